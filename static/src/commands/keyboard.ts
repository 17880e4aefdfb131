import { focusedEditor } from "../editor/CodeEditor";
import { sleep } from "../sleep";
import type { Notebook } from "../state/notebook";
import { isComposed } from "../ui/keys";
import { keyName } from "./command";
import { DEBUG_COMMANDS } from "./debugCommands";
import { commandsFor } from "./notebookCommands";

const SEQUENCE_MS = 1000;
const MAX_BUFFER_MS = 2000;
const CHORD = /^(Mod|Alt)-|^Shift-Enter$|\bF\d+$/;
const GLOBAL_KEYS = [
  "Mod-k",
  "Mod-s",
  ...Object.values(DEBUG_COMMANDS).flatMap(({ keys }) => keys),
];
const IN_A_CELL = "body, .cell, .cell button, .cell-source .cm-content";
const TEXT_FIELD = ".cm-content, textarea, input:not([type=checkbox], [type=radio], [type=range])";
const BUTTON_KEYS = /^(Enter|Arrow.*)$/;

/** Jupyter's two modes: a focused cell takes single keys, and its editor takes chords only. */
export function listenToKeyboard(notebook: Notebook): () => void {
  const { cells } = notebook;
  let previous = { key: "", at: 0 };
  /** Keys typed while a command waits for the server. They are replayed, as in a cell that it adds. */
  let buffered: KeyboardEvent[] | null = null;

  function run(event: KeyboardEvent, names: string[]): boolean {
    const command = commandsFor(notebook).find(({ keys }) => keys.some((k) => names.includes(k)));
    if (!command) return false;
    event.preventDefault();
    event.stopPropagation();
    const pending = command.run();
    if (pending instanceof Promise) void bufferKeysDuring(pending);
    return true;
  }

  async function bufferKeysDuring(work: Promise<unknown>): Promise<void> {
    const keys: KeyboardEvent[] = (buffered = []);
    await Promise.race([work, sleep(MAX_BUFFER_MS)]);
    // Yield between keys, so that each goes to the element that the previous one left focused.
    for (await sleep(0); buffered === keys && keys.length; await sleep(0)) {
      buffered = null;
      replay(keys.shift()!);
      // If the replayed key started another slow command, that one takes over the remaining keys.
      if (buffered) (buffered as KeyboardEvent[]).push(...keys);
      else buffered = keys;
    }
    if (buffered === keys) buffered = null;
  }

  function replay(event: KeyboardEvent): void {
    const copy = new KeyboardEvent("keydown", event);
    const unclaimed = document.activeElement!.dispatchEvent(copy);
    const editor = focusedEditor();
    if (unclaimed && editor && event.key.length === 1 && !CHORD.test(keyName(event))) {
      editor.dispatch(editor.state.replaceSelection(event.key), { userEvent: "input.type" });
    }
  }

  /** Runs in the capture phase, before CodeMirror, which binds some of the same chords. */
  function onChord(event: KeyboardEvent): void {
    const target = event.target as Element;
    const key = keyName(event);
    if (isComposed(event) || target.closest("dialog")) return;
    const isTyping = !CHORD.test(key) || key.endsWith("Enter");
    if (buffered && isTyping && target.matches(IN_A_CELL)) {
      event.preventDefault();
      event.stopPropagation();
      buffered.push(event);
    } else if (cells.typing && target.matches("body, .cell") && !GLOBAL_KEYS.includes(key)) {
      // The field that these keys are meant for has gone. Tab would lead to where they are commands.
      if (key === "Escape") cells.setTyping(false);
      if (key.endsWith("Tab") || key === " ") event.preventDefault();
      event.stopPropagation();
    } else if (GLOBAL_KEYS.includes(key) || (CHORD.test(key) && target.matches(IN_A_CELL))) {
      run(event, [key]);
    }
  }

  /** Runs in the bubble phase, so that editors and controls get single keys first. */
  function onKey(event: KeyboardEvent): void {
    const target = event.target as Element;
    const key = keyName(event);
    if (event.defaultPrevented || isComposed(event) || CHORD.test(key)) return;
    if (key === "Escape" && target.closest(".cell")) run(event, [key]);
    const handledIn = BUTTON_KEYS.test(key) ? "body, .cell" : "body, .cell, .cell button";
    if (key === "Escape" || !target.matches(handledIn)) return;
    if (!notebook.cells.selected.peek() && ["j", "k", "Enter"].includes(key)) {
      return notebook.cells.focus(notebook.cells.active.peek()[0]);
    }
    const sequence = event.timeStamp - previous.at < SEQUENCE_MS && !event.repeat;
    const used = run(event, sequence ? [key, `${previous.key} ${key}`] : [key]);
    previous = { key: used ? "" : key, at: event.timeStamp };
  }

  /** Only the user's own move out of a field ends typing, not the field's removal. */
  function onFocusOrPointer({ type, target }: Event): void {
    if (!(target instanceof Element) || target.closest("dialog")) return;
    const staysInField = type === "pointerdown" && document.activeElement?.matches(TEXT_FIELD);
    if (staysInField) return; // If the press moves the focus, a focus event follows.
    const cellId = target.closest<HTMLElement>(".cell")?.dataset.cellId;
    cells.setTyping(type === "focusin" && target.matches(TEXT_FIELD), cells.get(cellId));
  }

  /** A click on the page's background takes the focus from a field, and gives it to nothing. */
  function onClick(): void {
    if (document.activeElement === document.body) cells.setTyping(false);
  }

  const listening = new AbortController();
  for (const type of ["focusin", "pointerdown"]) {
    addEventListener(type, onFocusOrPointer, { capture: true, signal: listening.signal });
  }
  addEventListener("pointerup", onClick, { capture: true, signal: listening.signal });
  addEventListener("keydown", onChord, { capture: true, signal: listening.signal });
  addEventListener("keydown", onKey, { signal: listening.signal });
  return () => listening.abort();
}
