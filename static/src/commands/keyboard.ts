import type { Notebook } from "../state/notebook";
import { keyName } from "./keys";
import { commandsFor } from "./notebookCommands";

const SEQUENCE_MS = 1000;
const CHORD = /^(Mod|Alt)-|^Shift-Enter$/;
const ANYWHERE = ["Mod-k", "Mod-s"];

/** Jupyter's two modes: a focused cell takes single keys, and its editor takes chords only. */
export function listenToKeyboard(notebook: Notebook): () => void {
  let previous = { key: "", at: 0 };
  // "b" then "m" must change the new cell, so a key waits for the command before it.
  let running: Promise<unknown> | null = null;

  function press(event: KeyboardEvent, names: string[]): boolean {
    const find = () =>
      commandsFor(notebook).find(({ keys }) => keys.some((k) => names.includes(k)));
    const command = find();
    if (!command) return false;
    event.preventDefault();
    event.stopPropagation();
    const turn = running ? running.then(() => find()?.run()) : Promise.resolve(command.run());
    running = turn;
    void turn.finally(() => running === turn && (running = null));
    return true;
  }

  /** Before CodeMirror, which has uses of its own for some chords. */
  function onChord(event: KeyboardEvent): void {
    const target = event.target as Element;
    const key = keyName(event);
    if (!CHORD.test(key) || event.isComposing || target.closest("dialog")) return;
    if (ANYWHERE.includes(key) || target.matches("body, .cell, .cell-source *"))
      press(event, [key]);
  }

  /** After the editor and the controls, which have first call on single keys. */
  function onKey(event: KeyboardEvent): void {
    const target = event.target as Element;
    const key = keyName(event);
    if (event.defaultPrevented || CHORD.test(key)) return;
    if (key === "Escape" && target.closest(".cell")) press(event, [key]);
    if (key === "Escape" || !target.matches("body, .cell")) return;
    if (!notebook.selected.peek() && ["j", "k", "Enter"].includes(key)) {
      return notebook.focus(notebook.activeCells.peek()[0]);
    }
    const sequence = event.timeStamp - previous.at < SEQUENCE_MS && !event.repeat;
    const used = press(event, sequence ? [key, `${previous.key} ${key}`] : [key]);
    previous = { key: used ? "" : key, at: event.timeStamp };
  }

  const listening = new AbortController();
  addEventListener("keydown", onChord, { capture: true, signal: listening.signal });
  addEventListener("keydown", onKey, { signal: listening.signal });
  return () => listening.abort();
}
