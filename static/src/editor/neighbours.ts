import { completionStatus } from "@codemirror/autocomplete";
import type { EditorView } from "@codemirror/view";
import type { Cell } from "../state/cell";
import type { Notebook } from "../state/notebook";

/** An arrow key on the first or last row goes on to the neighbouring cell. */
export function moveToNeighbour(
  notebook: Notebook,
  cell: Cell,
  view: EditorView,
  step: 1 | -1,
): boolean {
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

/** Go from a cell's editor to the cell itself, where single keys are commands. */
export function leaveEditor(notebook: Notebook, cell: Cell): void {
  cell.editingProse.value = false;
  notebook.cells.focus(cell);
}
