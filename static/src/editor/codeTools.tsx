import type { EditorState } from "@codemirror/state";
import type { Tooltip } from "@codemirror/view";
import type { FileExcerpt, FormatReply, RenameReply } from "../protocol.generated";
import type { Cell } from "../state/cell";
import { toCodePoints, toPosition } from "../state/codePoints";
import type { Notebook } from "../state/notebook";
import { Dialog, FormDialog, showDialog } from "../ui/dialogs";
import { Field } from "../ui/Form";
import { plural } from "../ui/format";
import { toast } from "../ui/toasts";
import { ask, codeAt } from "./ask";
import "./codeTools.css";

const TIMEOUT_MS = 30_000;

export { startLinting } from "./lint";

export async function describe(
  notebook: Notebook,
  cell: Cell,
  state: EditorState,
  position: number,
): Promise<Tooltip | null> {
  if (!state.wordAt(position)) return null;
  const query = codeAt(cell, state, position);
  const reply = await ask(notebook, "hover", query, TIMEOUT_MS);
  if (!reply?.text) return null;
  const dom = Object.assign(document.createElement("pre"), { className: "hover" });
  dom.textContent = reply.text;
  const [pos, end] = [toPosition(query.code, reply.start), toPosition(query.code, reply.end)];
  return { pos, end, create: () => ({ dom }) };
}

export async function goToDefinition(
  notebook: Notebook,
  cell: Cell,
  state: EditorState,
  position = state.selection.main.head,
): Promise<void> {
  const reply = await ask(notebook, "definition", codeAt(cell, state, position), TIMEOUT_MS);
  const target = notebook.cells.get(reply?.cell_id);
  if (reply && target) {
    const text = target.draft.text.peek();
    const [from, to] = [toPosition(text, reply.start), toPosition(text, reply.end)];
    notebook.cells.focus(target, { from, to });
  } else if (reply?.file) showDialog(<Excerpt {...reply.file} />);
  else toast("No definition was found");
}

function Excerpt({ path, line, first_line, text }: FileExcerpt) {
  const show = (row: HTMLElement | null) =>
    void requestAnimationFrame(() => row?.scrollIntoView({ block: "center" }));
  return (
    <Dialog title={`${path.split("/").at(-1)}:${line}`} variant="wide">
      <p class="muted">{path}</p>
      <ol class="excerpt" start={first_line} tabIndex={0} data-initial>
        {text.split("\n").map((code, index) =>
          first_line + index === line ? (
            <li aria-current ref={show}>
              {code}
            </li>
          ) : (
            <li>{code}</li>
          ),
        )}
      </ol>
    </Dialog>
  );
}

export function askToRename(notebook: Notebook, cell: Cell, state: EditorState): void {
  const [word, text] = [state.wordAt(state.selection.main.head), state.doc.toString()];
  if (!word) return toast("Put the cursor on a name first");
  const old = text.slice(word.from, word.to);

  async function submit({ name = "" }: Record<string, string>) {
    const { structure, cells } = notebook;
    await structure.save(cells.all.peek());
    const { source, hash: base_hash } = cell.draft.base.peek();
    if (source !== text) throw new Error("The cell has changed meanwhile, so nothing was renamed.");
    const body = { offset: toCodePoints(text, word!.from), new_name: name, base_hash };
    await structure.rewrite<RenameReply>(`${cell.path}/rename`, body, ({ count, left_in }) => {
      const left = `. “${old}” is still written in ${plural(left_in.length, "cell")}`;
      return `Renamed in ${plural(count, "place")}${left_in.length ? left : ""}`;
    });
  }

  showDialog(
    <FormDialog title={`Rename ${old}`} action="Rename" submit={submit}>
      <div onFocusIn={({ target }) => (target as HTMLInputElement).select()}>
        <Field label="New name" name="name" defaultValue={old} required />
      </div>
    </FormDialog>,
  );
}

/** Format one cell, or else all. */
export async function format({ structure, cells }: Notebook, cell?: Cell): Promise<void> {
  await structure.save(cell ? [cell] : cells.all.peek());
  await structure.rewrite<FormatReply>("/format", { cell_ids: cell && [cell.id] }, (reply) => {
    const [changed, skipped] = [reply.undo?.edits?.length ?? 0, reply.skipped.length];
    const done = changed ? `Formatted ${plural(changed, "cell")}` : "Nothing to format";
    return skipped ? `${done}. Skipped ${plural(skipped, "cell")} with a syntax error` : done;
  });
}
