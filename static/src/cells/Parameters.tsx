import { useSignal } from "@preact/signals";
import { useRef } from "preact/hooks";
import type { CellView, ParameterField } from "../protocol.generated";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { Button } from "../ui/Button";
import { classes } from "../ui/format";
import { Notice } from "../ui/Notice";
import "./controls.css";

type Texts = Record<string, string | null>;

/** The form below the parameters cell. Its values are the session's, and change no file. */
export function Parameters({ cell }: { cell: Cell }) {
  const { rest, runs } = useNotebook();
  const fields = cell.view.value.parameters;
  // What has been typed is shown in place of the server's value until the server takes it.
  const typed = useSignal<Texts>({});
  const failure = useSignal<string | null>(null);
  const lastSent = useRef(Promise.resolve(true));
  if (!fields?.length) return null;

  /** One request at a time, so that a reset cannot overtake the change before it. */
  function send(values: Texts): Promise<boolean> {
    typed.value = { ...typed.value, ...values };
    return (lastSent.current = lastSent.current.then(() => put(values)));
  }

  async function put(values: Texts): Promise<boolean> {
    try {
      const { parameters } = await rest.put<CellView>("/parameters", { values });
      cell.patch({ parameters });
    } catch (error) {
      failure.value = (error as Error).message;
      return false;
    }
    const unsent = Object.entries(typed.value).filter(([name, text]) => values[name] !== text);
    typed.value = Object.fromEntries(unsent);
    if (!unsent.length) failure.value = null;
    return true;
  }

  const shown = ({ name, value, default: preset }: ParameterField) =>
    (Object.hasOwn(typed.value, name) ? typed.value[name] : value) ?? preset;
  return (
    <form
      class="outputs parameters"
      aria-label="Parameters"
      onSubmit={(event) => {
        event.preventDefault();
        void send(typed.value).then((isTaken) => isTaken && runs.runNotebook("notebook_run_all"));
      }}
    >
      <div class="controls">
        {fields.map((field) => (
          <label key={field.name} class={classes(field.value !== null && "changed")}>
            <span>{field.name}</span>
            {field.kind === "checkbox" ? (
              <input
                type="checkbox"
                checked={shown(field) === "True"}
                onChange={({ currentTarget: input }) =>
                  void send({ [field.name]: input.checked ? "True" : "False" })
                }
              />
            ) : (
              <input
                class={field.kind}
                title={`Default: ${field.default}`}
                spellcheck={false}
                value={shown(field)}
                onInput={({ currentTarget: input }) =>
                  (typed.value = { ...typed.value, [field.name]: input.value })
                }
                onChange={({ currentTarget: input }) => void send({ [field.name]: input.value })}
              />
            )}
          </label>
        ))}
      </div>
      {failure.value && <Notice tone="error">{failure.value}</Notice>}
      <div class="parameter-actions">
        <Button type="submit">Run with these</Button>
        <Button
          tone="quiet"
          disabled={fields.every((field) => shown(field) === field.default)}
          onClick={() => void send(Object.fromEntries(fields.map(({ name }) => [name, null])))}
        >
          Reset to defaults
        </Button>
      </div>
    </form>
  );
}
