import { createContext } from "preact";
import { useContext, useEffect } from "preact/hooks";
import { PlainText } from "../outputs/PlainText";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { useLoaded } from "../ui/hooks";

/** The cell whose output is being drawn. */
export const CellContext = createContext<Cell | null>(null);

/** An ipywidgets display: the widget while its kernel has it, else its text and a way back. */
export function WidgetOutput({ id, fallback }: { id: string; fallback: string }) {
  const { widgets, runs, readOnly } = useNotebook();
  const cell = useContext(CellContext);
  const model = widgets.get(id);
  const views = useLoaded(() => import("./Widget"), []).value;
  useEffect(() => {
    if (!model && !widgets.closed.has(id)) widgets.recover();
  }, [id, model]);

  if (model) return views ? <views.Widget id={id} /> : null;
  if (widgets.closed.has(id)) return null;
  return (
    <div>
      <PlainText text={fallback} />
      <p class="output-note">
        <span>This widget needs a live kernel.</span>
        {cell && !readOnly && (
          <button class="link" onClick={() => runs.runCell(cell, "cell_execute_rerun")}>
            Run the cell again
          </button>
        )}
      </p>
    </div>
  );
}
