import { createContext } from "preact";
import { useContext, useEffect } from "preact/hooks";
import { PlainText } from "../outputs/PlainText";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { useAsync } from "../ui/hooks";
import type { RenderBundle } from "./view";

/** The cell whose output is being drawn. */
export const CellContext = createContext<Cell | null>(null);

interface Props {
  id: string;
  fallback: string;
  renderBundle: RenderBundle;
}

/** An ipywidgets display: the widget while its kernel has it, else its text and a rerun link. */
export function WidgetOutput({ id, fallback, renderBundle }: Props) {
  const { widgets, runs, readOnly } = useNotebook();
  const cell = useContext(CellContext);
  const model = widgets.get(id);
  const views = useAsync(() => import("./Widget"), []).value;
  useEffect(() => {
    if (!model && !widgets.closed.has(id)) widgets.fetchMissing();
  }, [id, model]);

  if (model) return views ? <views.Widget id={id} renderBundle={renderBundle} /> : null;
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
