import { useState } from "preact/hooks";
import type { Dependency, ImportPreview } from "../protocol.generated";
import type { Notebook } from "../state/notebook";
import { closeDialog, Dialog } from "../ui/dialogs";
import { Field, Form } from "../ui/Form";
import { Notice } from "../ui/Notice";

const FORMATS = { "requirements.txt": "requirements", "environment.yaml": "environment_yaml" };
type Format = keyof typeof FORMATS;

/** Replace the dependencies with those of a pasted file, after showing what would change. */
export function ImportPackages({ rest }: Pick<Notebook, "rest">) {
  const [preview, setPreview] = useState<ImportPreview | null>(null);

  async function submit({ format, text }: Record<string, string>, form: HTMLFormElement) {
    const body = { [FORMATS[format as Format]]: text };
    if (!preview) return setPreview(await rest.post(`/environment/${format}/preview`, body));
    await rest.post("/environment/jobs", { action: "import", ...body });
    if (form.isConnected) closeDialog();
  }
  const names = (list: Dependency[]) =>
    list.map(({ name, specifier }) => name + (specifier ?? "")).join(", ") || "nothing";

  return (
    <Dialog title="Import packages">
      <Form action={preview ? "Import" : "Preview"} submit={submit}>
        <div class="form" onInput={() => setPreview(null)}>
          <Field label="Format" name="format" options={Object.keys(FORMATS)} />
          <Field label="Contents" name="text" rows={8} required />
        </div>
        {preview && (
          <Notice tone="info">
            Adds {names(preview.additions)}. Removes {names(preview.removals)}.
          </Notice>
        )}
        {preview?.warnings.map((warning) => (
          <Notice tone="warn">{warning}</Notice>
        ))}
      </Form>
    </Dialog>
  );
}
