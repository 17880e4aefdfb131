import { focusedEditor } from "../editor/CodeEditor";
import { KINDS } from "../editor/languages";
import type { Cell } from "../state/cell";
import { contentOf, type Language } from "../state/structure";
import type { Command } from "./command";

const isCode = (cell: Cell) => cell.language.peek() !== "markdown";
const isPython = (cell: Cell) => cell.language.peek() === "python";

function insert(cell: Cell, side: "before" | "after", caret: "cell" | "editor") {
  return cell.notebook.structure.add({ language: "python" }, { [side]: cell }, caret);
}

function step(cell: Cell, direction: 1 | -1): void {
  cell.notebook.focus(cell.notebook.neighbour(cell, direction));
}

function shift(cell: Cell, direction: 1 | -1) {
  const { notebook } = cell;
  const side = direction < 0 ? "before" : "after";
  return notebook.structure.move(cell, notebook.neighbour(cell, direction), side);
}

function openPanel(cell: Cell, panel: string): void {
  cell.notebook.selected.value = cell;
  cell.notebook.panel.value = panel;
}

export const CELL_COMMANDS = {
  run: {
    label: "Run cell",
    keys: ["Mod-Enter"],
    run(cell) {
      cell.notebook.runs.runCell(cell);
      if (!isCode(cell)) cell.notebook.focus(cell);
    },
  },
  runAndAdvance: {
    label: "Run cell and go to the next",
    keys: ["Shift-Enter"],
    run(cell) {
      cell.notebook.runs.runCell(cell);
      return cell.notebook.neighbour(cell, 1) ? step(cell, 1) : insert(cell, "after", "editor");
    },
  },
  runAndInsert: {
    label: "Run cell and add one below",
    keys: ["Alt-Enter"],
    run(cell) {
      cell.notebook.runs.runCell(cell);
      return insert(cell, "after", "editor");
    },
  },
  rerun: {
    label: "Run again, without the cache",
    keys: ["Mod-Shift-Enter"],
    when: isCode,
    run: (cell) => cell.notebook.runs.runCell(cell, "cell_execute_rerun"),
  },
  force: {
    label: "Run alone, on stored inputs",
    when: isCode,
    run: (cell) => cell.notebook.runs.runCell(cell, "cell_execute_force"),
  },

  edit: { label: "Edit cell", keys: ["Enter"], run: (cell) => cell.notebook.focus(cell, "editor") },
  leave: {
    label: "Leave the editor",
    keys: ["Escape"],
    run(cell) {
      cell.editingProse.value = false;
      cell.notebook.focus(cell);
    },
  },
  previous: { label: "Select the cell above", keys: ["ArrowUp", "k"], run: (c) => step(c, -1) },
  next: { label: "Select the cell below", keys: ["ArrowDown", "j"], run: (c) => step(c, 1) },

  addAbove: { label: "Add a cell above", keys: ["a"], run: (c) => insert(c, "before", "cell") },
  addBelow: { label: "Add a cell below", keys: ["b"], run: (c) => insert(c, "after", "cell") },
  moveUp: { label: "Move up", keys: ["Mod-Shift-ArrowUp"], run: (cell) => shift(cell, -1) },
  moveDown: { label: "Move down", keys: ["Mod-Shift-ArrowDown"], run: (cell) => shift(cell, 1) },
  duplicate: {
    label: "Duplicate",
    run: (cell) => cell.notebook.structure.add(contentOf(cell), { after: cell }, "cell"),
  },
  copy: { label: "Copy cell", keys: ["c"], run: (cell) => cell.notebook.structure.copy(cell) },
  cut: {
    label: "Cut cell",
    keys: ["x"],
    run(cell) {
      cell.notebook.structure.copy(cell);
      return cell.notebook.structure.remove(cell, false);
    },
  },
  paste: { label: "Paste cell below", keys: ["v"], run: (c) => c.notebook.structure.paste(c) },
  split: {
    label: "Split at the cursor",
    keys: ["Mod-_"],
    when: () => focusedEditor() !== null,
    run: (cell) => cell.notebook.structure.split(cell, focusedEditor()!.state.selection.main.head),
  },
  merge: {
    label: "Merge with the cell below",
    keys: ["Shift-m"],
    run: (cell) => cell.notebook.structure.mergeWithNext(cell),
  },
  remove: {
    label: "Delete cell",
    keys: ["d d"],
    danger: true,
    run: (cell) => cell.notebook.structure.remove(cell),
  },

  toggleOutput: {
    label: "Hide or show the output",
    keys: ["o"],
    when: isCode,
    run: (cell) => (cell.outputHidden.value = !cell.outputHidden.peek()),
  },
  tests: {
    label: "Hide or show tests",
    keys: ["t"],
    when: isPython,
    run: (cell) => (cell.testsOpen.value = !cell.testsOpen.peek()),
  },
  inspect: { label: "Inspect its inputs", when: isPython, run: (c) => openPanel(c, "inspect") },
  history: { label: "Earlier versions", run: (cell) => openPanel(cell, "history") },
} satisfies Record<string, Command<Cell>>;

const LANGUAGE_KEYS: Record<string, string[]> = { python: ["y"], markdown: ["m"] };

export const LANGUAGE_COMMANDS: Command<Cell>[] = Object.entries(KINDS).map(([language, kind]) => ({
  label: `Change to ${kind.name}`,
  keys: LANGUAGE_KEYS[language],
  when: (cell) => cell.language.peek() !== language,
  run: (cell) => cell.notebook.structure.setLanguage(cell, language as Language),
}));
