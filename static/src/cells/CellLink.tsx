import type { ComponentChildren } from "preact";
import { useNotebook } from "../state/notebook";

/** A cell's name, which selects it. */
export function CellLink({ id, children }: { id: string; children?: ComponentChildren }) {
  const notebook = useNotebook();
  const cell = notebook.cells.get(id);
  if (!cell) return <span>{children ?? id}</span>;
  return (
    <button class="link" onClick={() => notebook.cells.focus(cell)}>
      {children ?? cell.label}
    </button>
  );
}
