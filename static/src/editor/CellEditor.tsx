import {
  autocompletion,
  closeCompletion,
  completionStatus,
  currentCompletions,
} from "@codemirror/autocomplete";
import { setDiagnostics, type Diagnostic } from "@codemirror/lint";
import { Prec, type EditorState, type Extension } from "@codemirror/state";
import { EditorView, keymap, lineNumbers, placeholder } from "@codemirror/view";
import { computed } from "@preact/signals";
import { useMemo } from "preact/hooks";
import * as preferences from "../preferences";
import type { CellDiagnostic } from "../protocol.generated";
import type { FocusTarget, Cell } from "../state/cell";
import { useNotebook, type Notebook } from "../state/notebook";
import { CodeEditor } from "./CodeEditor";
import { COMPLETION_OPTIONS, kernelHelp } from "./kernelHelp";
import { kindOf } from "./languages";

export function CellEditor({ cell }: { cell: Cell }) {
  const notebook = useNotebook();
  const language = cell.language.value;
  const numbered = preferences.lineNumbers.value;
  const extensions = useMemo(
    () => [extensionsFor(notebook, cell, language), numbered ? lineNumbers() : []],
    [cell, language, numbered],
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
    Prec.highest(keymap.of([{ key: "Escape", run: dropUnseenCompletion }])),
    kind.grammar ?? [],
    kind.marks,
    kind.placeholder ? placeholder(kind.placeholder) : [],
    language === "python" || language === "r" ? kernelHelp(notebook, cell) : [],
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

/** An arrow key on the first or last row goes on to the neighbouring cell. */
function moveToNeighbour(notebook: Notebook, cell: Cell, view: EditorView, step: 1 | -1): boolean {
  const { empty, head } = view.state.selection.main;
  const edge = view.coordsAtPos(step < 0 ? 0 : view.state.doc.length);
  const cursor = view.coordsAtPos(head);
  const neighbour = notebook.cells.neighbour(cell, step);
  if (!empty || !neighbour || completionStatus(view.state) === "active") return false;
  if (!edge || !cursor || Math.abs(edge.top - cursor.top) > 4) return false;
  const isProse = neighbour.language.peek() === "markdown" && !neighbour.editingProse.peek();
  const nearestEnd = step < 0 ? "end" : "start";
  notebook.cells.focus(neighbour, isProse ? "cell" : nearestEnd);
  return true;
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
      view.focus();
    }),
    computed(() => cell.view.value.annotation_diagnostics).subscribe((found) => {
      const underlines = found.flatMap((one) => underline(one, view.state));
      view.dispatch(setDiagnostics(view.state, underlines));
    }),
  ];
  return () => stops.forEach((stop) => stop());
}

function selectionFor(target: Exclude<FocusTarget, "cell">, { doc, selection }: EditorState) {
  if (target === "editor") return selection;
  if (typeof target === "string") return { anchor: target === "start" ? 0 : doc.length };
  return { anchor: doc.line(Math.max(1, Math.min(target.line, doc.lines))).to };
}

function underline(
  { line, severity, message }: CellDiagnostic,
  { doc }: EditorState,
): Diagnostic[] {
  if (!line || line > doc.lines) return [];
  const { from, to } = doc.line(line);
  return [{ from, to, message, severity: severity === "warn" ? "warning" : severity }];
}
