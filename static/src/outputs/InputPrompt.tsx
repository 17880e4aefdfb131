import { useEffect, useLayoutEffect, useRef } from "preact/hooks";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { hasActedSince } from "../ui/activity";
import { isEnter } from "../ui/keys";

/** An answered field stays this long, so that what is typed ahead for pdb is not taken as commands. */
const LINGER_MS = 1000;

type Props = NonNullable<Cell["inputRequest"]["value"]> & { cell: Cell };

/** The field that answers a call of `input()`. */
export function InputPrompt({ cell, prompt, password, answered }: Props) {
  const notebook = useNotebook();
  const field = useRef<HTMLInputElement>(null);

  // It takes the keyboard only from a user who is waiting for this cell.
  useLayoutEffect(() => {
    const asked = notebook.runs.ownRunRequestedAt;
    const isOnCell = document.activeElement === field.current!.closest(".cell");
    if (!answered && asked && (isOnCell || !hasActedSince(asked))) field.current!.focus();
  }, [answered]);

  useLayoutEffect(() => {
    const input = field.current;
    return () => {
      // Keys of a user who is still typing must not reach the cell as commands.
      if (document.activeElement === input && !input?.value) notebook.cells.focus(cell);
    };
  }, []);

  useEffect(() => {
    if (!answered) return;
    const hide = () => !field.current!.value && (cell.inputRequest.value = null);
    const timer = setTimeout(hide, LINGER_MS);
    return () => clearTimeout(timer);
  }, [answered]);

  const answer = (event: KeyboardEvent) => {
    if (!isEnter(event) || answered) return;
    const value = field.current!.value;
    if (!notebook.socket.send("input_reply", { cell_id: cell.id, value })) return;
    field.current!.value = "";
    cell.inputRequest.value = { cell_id: cell.id, prompt, password, answered: true };
  };
  const shared = { ref: field, onKeyDown: answer, autocomplete: "off" };
  return (
    <label class="question">
      <span>{answered ? "…" : prompt || "Input"}</span>
      {password ? <input type="password" {...shared} /> : <input {...shared} />}
    </label>
  );
}
