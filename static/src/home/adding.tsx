import { useConfig } from "../api/config";
import { api, ApiError } from "../api/http";
import type {
  Config,
  DiscoverReply,
  ImportedIpynb,
  ImportedSnapshot,
  Opened,
} from "../protocol.generated";
import { linkTo } from "../router";
import { FormDialog, showDialog, showNameDialog } from "../ui/dialogs";
import { Field } from "../ui/Form";
import { Notice } from "../ui/Notice";
import { toast } from "../ui/toasts";

type Imported = ImportedIpynb | ImportedSnapshot;

/** Joining the new session shows the cells at once, where opening would wait for its packages. */
function goToSession({ path, session_id }: Opened): void {
  location.hash = linkTo("notebook", path, session_id);
}

export function showCreateDialog(): void {
  showDialog(<CreateDialog />);
}

function CreateDialog() {
  const config = useConfig();
  async function create(values: Record<string, string>) {
    const { default_parent_path: parent_path } = config ?? (await api.get<Config>("/config"));
    goToSession(await api.post<Opened>("/create", { ...values, parent_path, starter_cell: true }));
  }
  return (
    <FormDialog title="New notebook" action="Create" submit={create}>
      <Field label="Name" name="name" required />
      {config && !config.python_selection_fixed && (
        <Field label="Python" name="python_version" options={config.available_python_versions} />
      )}
    </FormDialog>
  );
}

/** If the file's name is taken, another is offered: at once for a file that is `alone`. */
export async function importFile(file: File, alone: boolean, onAdded: () => void): Promise<void> {
  const importAs = (name?: string) =>
    upload(file, name).then((imported) => {
      onAdded();
      // After the dialog that asked for the name has closed.
      setTimeout(() => announce(imported, alone));
    });
  try {
    await importAs();
  } catch (error) {
    if (!(error instanceof ApiError && error.status === 409)) throw error;
    const [title, name] = [`The name of ${file.name} is taken`, await freeName(file)];
    const ask = () => showNameDialog(title, name, importAs);
    if (alone) ask();
    else toast(title, { failed: true, action: { label: "Choose another", run: ask } });
  }
}

async function freeName(file: File): Promise<string> {
  const { notebooks } = await api.get<DiscoverReply>("/discover");
  const stem = file.name.replace(/(\.snapshot)?\.\w+$/, "");
  let number = 2;
  while (notebooks.some(({ name }) => name === `${stem} ${number}`)) number++;
  return `${stem} ${number}`;
}

function upload(file: File, name?: string): Promise<Imported> {
  const form = new FormData();
  form.set("file", file);
  if (name) form.set("name", name);
  const path = /\.zip$/i.test(file.name) ? "/import-snapshot" : "/import";
  return api.post<Imported>(path, form);
}

function announce(imported: Imported, thenOpen: boolean): void {
  const report = imported.import_report;
  const warnings = "warnings" in report ? report.warnings : [];
  if (warnings.length) {
    showDialog(
      <FormDialog
        title={`Imported ${imported.name}`}
        action="Open"
        submit={() => goToSession(imported)}
      >
        {warnings.map((warning) => (
          <Notice tone="warn">{warning}</Notice>
        ))}
      </FormDialog>,
    );
  } else if (thenOpen) goToSession(imported);
  else toast(`Imported ${imported.name}`);
}
