import { Plus } from "lucide-preact";
import { KINDS } from "../editor/languages";
import { useNotebook } from "../state/notebook";
import { Button } from "../ui/Button";
import { useKeptFocus } from "../ui/focus";
import { toastOnError } from "../ui/toasts";
import { CellBlock } from "./CellBlock";
import "./cells.css";

/** About a screenful, drawn in full before anything has been measured. */
const FIRST_SCREEN = 8;

export function CellList() {
  const notebook = useNotebook();
  const cells = notebook.cells.shown.value;
  useKeptFocus();
  return (
    <>
      {!cells.length && (
        <div class="empty">
          <h2>An empty notebook</h2>
          <p>
            Add a cell here, or in <code>{notebook.path}</code> with another editor.
          </p>
        </div>
      )}
      <div class="cells">
        {cells.map((cell, index) => (
          <CellBlock key={cell.id} cell={cell} eager={index < FIRST_SCREEN} />
        ))}
      </div>
      <div class="add-cells" role="group" aria-label="Add a cell">
        {Object.entries(KINDS).map(([language, { name }]) => (
          <Button
            icon={Plus}
            tone="quiet"
            onClick={() => toastOnError(notebook.structure.add({ language }))}
          >
            {name}
          </Button>
        ))}
      </div>
    </>
  );
}
