import type { TargetedDragEvent } from "preact";
import type { Cell } from "../state/cell";
import type { StructureEditor } from "../state/structure";
import { toastOnError } from "../ui/toasts";

type Drag = TargetedDragEvent<HTMLElement>;

let dragged: Cell | null = null;

/** Attributes for the grip that moves `cell`. */
export function dragHandle(cell: Cell) {
  return {
    draggable: true,
    onDragStart({ dataTransfer, currentTarget }: Drag) {
      dragged = cell;
      dataTransfer!.setData("application/x-strata-cell", cell.id);
      dataTransfer!.setDragImage(currentTarget.closest(".cell")!, 0, 0);
    },
    onDragEnd: () => (dragged = null),
  };
}

function sideOf({ currentTarget, clientY }: Drag): "before" | "after" {
  const { top, height } = currentTarget.getBoundingClientRect();
  return clientY < top + height / 2 ? "before" : "after";
}

/** Attributes that let a dragged cell be dropped above or below `cell`. */
export function dropTarget(cell: Cell, structure: StructureEditor) {
  return {
    onDragOver(event: Drag) {
      if (!dragged) return;
      event.preventDefault();
      event.currentTarget.dataset.drop = sideOf(event);
    },
    onDragLeave: (event: Drag) => delete event.currentTarget.dataset.drop,
    onDrop(event: Drag) {
      delete event.currentTarget.dataset.drop;
      if (dragged) void toastOnError(structure.move(dragged, cell, sideOf(event)));
    },
  };
}
