import { autocompletion, closeCompletion, currentCompletions } from "@codemirror/autocomplete";
import { Prec, type EditorState, type Extension } from "@codemirror/state";
import { EditorView, keymap, lineNumbers, placeholder } from "@codemirror/view";
import { useComputed } from "@preact/signals";
import { useMemo } from "preact/hooks";
import * as preferences from "../preferences";
import type { FocusTarget, Cell } from "../state/cell";
import { useNotebook, type Notebook } from "../state/notebook";
import { ADDONS, codeToolTriggers } from "./addons";
import { CodeEditor } from "./CodeEditor";
import { COMPLETION_OPTIONS, kernelHelp } from "./kernelHelp";
import { kindOf } from "./languages";
import { moveToNeighbour } from "./neighbours";
import { bindUnderlines, underlines } from "./underlines";

export function CellEditor({ cell }: { cell: Cell }) {
  const notebook = useNotebook();
  const language = cell.language.value;
  const numbered = preferences.lineNumbers.value;
  const [isPython, panel] = [language === "python", notebook.panel.value];
  const hasMargin = useComputed(
    () => cell.breakpoints.value.length > 0 || notebook.debugger.isActive.value,
  ).value;
  const addons = [
    preferences.vim.value && ADDONS.vim(),
    isPython && (hasMargin || panel === "debugger") && ADDONS.breakpoints(),
    panel === "find" && ADDONS.matches(),
  ];
  const own = useMemo(() => extensionsFor(notebook, cell, language), [cell, language]);
  const extensions = useMemo(
    () => [
      own,
      addons.map((addon) => (addon ? addon(notebook, cell) : [])),
      numbered ? lineNumbers() : [],
    ],
    [own, numbered, ...addons],
  );
  return (
    <CodeEditor
      text={cell.draft.text}
      onEdit={(text) => cell.draft.edit(text)}
      extensions={extensions}
      saved={cell.savedEditor}
      onView={(view) => bindToCell(notebook, cell, view)}
    />
  );
}

function extensionsFor(notebook: Notebook, cell: Cell, language: string): Extension {
  const kind = kindOf(language);
  return [
    underlines,
    Prec.highest(keymap.of([{ key: "Escape", run: dropUnseenCompletion }])),
    kind.grammar ?? [],
    kind.marks,
    kind.placeholder ? placeholder(kind.placeholder) : [],
    language === "python" || language === "r" ? kernelHelp(notebook, cell) : [],
    language === "python" ? codeToolTriggers(notebook, cell) : [],
    language === "sql" ? autocompletion(COMPLETION_OPTIONS) : [],
    // Tab indents in here, so editors are entered with Enter and left out of the tab order.
    EditorView.contentAttributes.of({ "aria-label": `${kind.name} source`, tabindex: "-1" }),
    EditorView.domEventHandlers({ blur: () => cell.draft.save() }),
    keymap.of([
      { key: "ArrowUp", run: (view) => moveToNeighbour(notebook, cell, view, -1) },
      { key: "ArrowDown", run: (view) => moveToNeighbour(notebook, cell, view, 1) },
    ]),
  ];
}

/** Completions that are still being fetched would use up the Esc that is to leave the editor. */
function dropUnseenCompletion(view: EditorView): boolean {
  if (!currentCompletions(view.state).length) closeCompletion(view);
  return false;
}

/** Apply the cell's focus requests and diagnostics to `view`. Returns a stop function. */
function bindToCell({ cells }: Notebook, cell: Cell, view: EditorView): () => void {
  // This editor replaces one that had the keyboard, as when the cell's kind changes.
  if (cells.editing === cell && document.activeElement === document.body) view.focus();
  const stops = [
    cell.focusRequest.subscribe((target) => {
      if (!target || target === "cell") return;
      cell.focusRequest.value = null;
      view.dispatch({ selection: selectionFor(target, view.state), scrollIntoView: true });
      if (!(typeof target === "object" && "quietly" in target)) view.focus();
    }),
    ...bindUnderlines(cell, view),
  ];
  return () => stops.forEach((stop) => stop());
}

function selectionFor(target: Exclude<FocusTarget, "cell">, { doc, selection }: EditorState) {
  if (target === "editor") return selection;
  if (typeof target === "string") return { anchor: target === "start" ? 0 : doc.length };
  if ("from" in target) {
    return { anchor: Math.min(target.from, doc.length), head: Math.min(target.to, doc.length) };
  }
  return { anchor: doc.line(Math.max(1, Math.min(target.line, doc.lines))).to };
}
