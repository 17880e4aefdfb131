import { focusedEditor } from "../editor/CodeEditor";
import type { Notebook } from "../state/notebook";
import { keyName } from "./keys";
import { commandsFor } from "./notebookCommands";

const SEQUENCE_MS = 1000;
const LONGEST_HOLD_MS = 2000;
const CHORD = /^(Mod|Alt)-|^Shift-Enter$/;
const ANYWHERE = ["Mod-k", "Mod-s"];
const IN_A_CELL = "body, .cell, .cell button, .cell-source .cm-content";
const BUTTON_KEYS = /^(Enter|Arrow.*)$/;

const pause = (ms: number) => new Promise((resume) => setTimeout(resume, ms));

/** Jupyter's two modes: a focused cell takes single keys, and its editor takes chords only. */
export function listenToKeyboard(notebook: Notebook): () => void {
  let previous = { key: "", at: 0 };
  /** Keys pressed while a command waits for the server, which are meant for the cell it brings. */
  let held: KeyboardEvent[] | null = null;

  function run(event: KeyboardEvent, names: string[]): boolean {
    const command = commandsFor(notebook).find(({ keys }) => keys.some((k) => names.includes(k)));
    if (!command) return false;
    event.preventDefault();
    event.stopPropagation();
    const pending = command.run();
    if (pending instanceof Promise) void holdKeysDuring(pending);
    return true;
  }

  async function holdKeysDuring(work: Promise<unknown>): Promise<void> {
    const keys: KeyboardEvent[] = (held = []);
    await Promise.race([work, pause(LONGEST_HOLD_MS)]);
    // Each key goes to whatever has the focus once the one before it has been drawn.
    for (await pause(0); held === keys && keys.length; await pause(0)) {
      held = null;
      replay(keys.shift()!);
      if (held) (held as KeyboardEvent[]).push(...keys);
      else held = keys;
    }
    if (held === keys) held = null;
  }

  function replay(event: KeyboardEvent): void {
    const copy = new KeyboardEvent("keydown", event);
    const unclaimed = document.activeElement!.dispatchEvent(copy);
    const editor = focusedEditor();
    if (unclaimed && editor && event.key.length === 1 && !CHORD.test(keyName(event))) {
      editor.dispatch(editor.state.replaceSelection(event.key), { userEvent: "input.type" });
    }
  }

  /** Before CodeMirror, which has uses of its own for some chords. */
  function onChord(event: KeyboardEvent): void {
    const target = event.target as Element;
    const key = keyName(event);
    if (event.isComposing || target.closest("dialog")) return;
    const isTyping = !CHORD.test(key) || key.endsWith("Enter");
    if (held && isTyping && target.matches(IN_A_CELL)) {
      event.preventDefault();
      event.stopPropagation();
      held.push(event);
    } else if (ANYWHERE.includes(key) || (CHORD.test(key) && target.matches(IN_A_CELL))) {
      run(event, [key]);
    }
  }

  /** After the editor and the controls, which have first call on single keys. */
  function onKey(event: KeyboardEvent): void {
    const target = event.target as Element;
    const key = keyName(event);
    if (event.defaultPrevented || CHORD.test(key)) return;
    if (key === "Escape" && target.closest(".cell")) run(event, [key]);
    const takers = BUTTON_KEYS.test(key) ? "body, .cell" : "body, .cell, .cell button";
    if (key === "Escape" || !target.matches(takers)) return;
    if (!notebook.selected.peek() && ["j", "k", "Enter"].includes(key)) {
      return notebook.focus(notebook.activeCells.peek()[0]);
    }
    const sequence = event.timeStamp - previous.at < SEQUENCE_MS && !event.repeat;
    const used = run(event, sequence ? [key, `${previous.key} ${key}`] : [key]);
    previous = { key: used ? "" : key, at: event.timeStamp };
  }

  const listening = new AbortController();
  addEventListener("keydown", onChord, { capture: true, signal: listening.signal });
  addEventListener("keydown", onKey, { signal: listening.signal });
  return () => listening.abort();
}
