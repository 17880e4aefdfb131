import { Decoration, EditorView, gutter, GutterMarker } from "@codemirror/view";
import { computed } from "@preact/signals";
import type { Cell } from "../state/cell";
import type { Notebook } from "../state/notebook";
import { redraw, redrawOn } from "./redraw";
import "./breakpoints.css";

class Dot extends GutterMarker {
  override elementClass = "breakpoint";
}

const dot = new Dot();
const pausedLine = Decoration.line({ class: "paused-line" });

/** The margin in which breakpoints are set, and the line at which the debugger has paused. */
export const addon = (notebook: Notebook, cell: Cell) => {
  const frame = computed(() => {
    const chosen = notebook.debugger.frame.value;
    return chosen?.cell_id === cell.id ? chosen : null;
  });
  return [
    redrawOn(cell.breakpoints, frame),
    gutter({
      class: "breakpoints",
      renderEmptyElements: true,
      lineMarker: ({ state }, { from }) =>
        cell.breakpoints.peek().includes(state.doc.lineAt(from).number) ? dot : null,
      lineMarkerChange: ({ transactions }) =>
        transactions.some(({ effects }) => effects.some((effect) => effect.is(redraw))),
      domEventHandlers: {
        mousedown({ state }, { from }) {
          notebook.debugger.toggleBreakpoint(cell, state.doc.lineAt(from).number);
          return true;
        },
      },
    }),
    EditorView.decorations.of(({ state: { doc } }) => {
      const { line = 0, code = "" } = frame.peek() ?? {};
      // The cell may have been edited since the run began.
      const isThere = line > 0 && line <= doc.lines && doc.line(line).text.trim().startsWith(code);
      return isThere ? Decoration.set(pausedLine.range(doc.line(line).from)) : Decoration.none;
    }),
    // A breakpoint stays with its line as others come and go.
    EditorView.updateListener.of(({ docChanged, changes, startState: { doc: old }, state }) => {
      const lines = cell.breakpoints.peek();
      if (!docChanged || !lines.length) return;
      const moved = lines
        .filter((line) => line <= old.lines)
        .map((line) => state.doc.lineAt(changes.mapPos(old.line(line).from, 1)).number);
      cell.breakpoints.value = [...new Set(moved)];
    }),
  ];
};
