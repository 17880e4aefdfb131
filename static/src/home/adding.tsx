import { useConfig } from "../api/config";
import { api } from "../api/http";
import type { Config, ImportedIpynb, ImportedSnapshot, Opened } from "../protocol.generated";
import { linkTo } from "../router";
import { FormDialog, showDialog } from "../ui/dialogs";
import { Field } from "../ui/Form";
import { Notice } from "../ui/Notice";
import { toast } from "../ui/toasts";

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

export async function importFile(file: File, thenOpen: boolean): Promise<void> {
  const form = new FormData();
  form.set("file", file);
  const path = /\.zip$/i.test(file.name) ? "/import-snapshot" : "/import";
  const imported = await api.post<ImportedIpynb | ImportedSnapshot>(path, form);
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
