import { autocompletion, completionStatus } from "@codemirror/autocomplete";
import { setDiagnostics, type Diagnostic } from "@codemirror/lint";
import type { EditorState, Extension } from "@codemirror/state";
import { EditorView, keymap, lineNumbers, placeholder } from "@codemirror/view";
import { computed } from "@preact/signals";
import { useMemo } from "preact/hooks";
import * as preferences from "../preferences";
import type { CellDiagnostic } from "../protocol.generated";
import type { Caret, Cell } from "../state/cell";
import { CodeEditor } from "./CodeEditor";
import { COMPLETION_OPTIONS, kernelHelp } from "./kernelHelp";
import { kindOf } from "./languages";

export function CellEditor({ cell }: { cell: Cell }) {
  const language = cell.language.value;
  const numbered = preferences.lineNumbers.value;
  const extensions = useMemo(
    () => [extensionsFor(cell, language), numbered ? lineNumbers() : []],
    [cell, language, numbered],
  );
  return (
    <CodeEditor
      text={cell.draft.text}
      onEdit={(text) => cell.draft.edit(text)}
      extensions={extensions}
      parked={cell.parkedEditor}
      onView={(view) => follow(cell, view)}
    />
  );
}

function extensionsFor(cell: Cell, language: string): Extension {
  const kind = kindOf(language);
  return [
    kind.grammar ?? [],
    kind.marks,
    kind.placeholder ? placeholder(kind.placeholder) : [],
    language === "python" || language === "r" ? kernelHelp(cell) : [],
    language === "sql" ? autocompletion(COMPLETION_OPTIONS) : [],
    // Tab indents in here, so editors are entered with Enter and left out of the tab order.
    EditorView.contentAttributes.of({ "aria-label": `${kind.name} source`, tabindex: "-1" }),
    EditorView.domEventHandlers({ blur: () => cell.draft.save() }),
    keymap.of([
      { key: "ArrowUp", run: (view) => leave(cell, view, -1) },
      { key: "ArrowDown", run: (view) => leave(cell, view, 1) },
    ]),
  ];
}

/** An arrow key on the first or last row goes on to the neighbouring cell. */
function leave(cell: Cell, view: EditorView, step: 1 | -1): boolean {
  const { empty, head } = view.state.selection.main;
  const edge = view.coordsAtPos(step < 0 ? 0 : view.state.doc.length);
  const cursor = view.coordsAtPos(head);
  const neighbour = cell.notebook.neighbour(cell, step);
  if (!empty || !neighbour || completionStatus(view.state) === "active") return false;
  if (!edge || !cursor || Math.abs(edge.top - cursor.top) > 4) return false;
  const isProse = neighbour.language.peek() === "markdown" && !neighbour.editingProse.peek();
  cell.notebook.focus(neighbour, isProse ? "cell" : step < 0 ? "end" : "start");
  return true;
}

function follow(cell: Cell, view: EditorView): () => void {
  const stops = [
    cell.caret.subscribe((caret) => {
      if (!caret || caret === "cell") return;
      cell.caret.value = null;
      view.dispatch({ selection: selectionFor(caret, view.state), scrollIntoView: true });
      view.focus();
    }),
    computed(() => cell.view.value.annotation_diagnostics).subscribe((found) => {
      const underlines = found.flatMap((one) => underline(one, view.state));
      view.dispatch(setDiagnostics(view.state, underlines));
    }),
  ];
  return () => stops.forEach((stop) => stop());
}

function selectionFor(caret: Exclude<Caret, "cell">, { doc, selection }: EditorState) {
  if (caret === "editor") return selection;
  if (typeof caret === "string") return { anchor: caret === "start" ? 0 : doc.length };
  return { anchor: doc.line(Math.max(1, Math.min(caret.line, doc.lines))).to };
}

function underline(
  { line, severity, message }: CellDiagnostic,
  { doc }: EditorState,
): Diagnostic[] {
  if (!line || line > doc.lines) return [];
  const { from, to } = doc.line(line);
  return [{ from, to, message, severity: severity === "warn" ? "warning" : severity }];
}
