import { useConfig } from "../api/config";
import { useNotebook } from "../state/notebook";
import { Switch } from "../ui/Form";
import { toastOnError } from "../ui/toasts";
import { Kernels } from "./Kernels";
import { Workers } from "./Workers";

/** How and where cells run. */
export function RuntimePanel() {
  const notebook = useNotebook();
  const { run_on_save, timeout, ai } = notebook.settings;
  const configure = (path: string, body: object) => toastOnError(notebook.configure(path, body));
  return (
    <>
      <Switch
        label="Run a cell when it is saved from an editor"
        checked={run_on_save}
        onChange={(on) => configure("/run-on-save", { run_on_save: on })}
      />
      <label class="setting">
        Timeout, in seconds
        <input
          type="number"
          key={timeout}
          min={1}
          max={86400}
          step="any"
          placeholder="None"
          defaultValue={String(timeout ?? "")}
          onChange={({ currentTarget: input }) =>
            input.reportValidity() &&
            configure("/timeout", { timeout: input.valueAsNumber || null })
          }
        />
      </label>
      <label class="setting">
        Model for prompt cells
        <input
          key={ai.model}
          placeholder="The server's"
          defaultValue={String(ai.model ?? "")}
          onChange={(event) => configure("/ai", { model: event.currentTarget.value })}
        />
      </label>
      <Kernels />
      {useConfig()?.workers_panel === "shown" && <Workers />}
    </>
  );
}
