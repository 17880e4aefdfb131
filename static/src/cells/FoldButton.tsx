import { ChevronDown, ChevronRight } from "lucide-preact";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { IconButton } from "../ui/Button";
import { plural } from "../ui/format";

/** Folds and unfolds the cells under a heading. */
export function FoldButton({ cell }: { cell: Cell }) {
  const { cells } = useNotebook();
  const isFolded = cells.folds.has(cell);
  return (
    <IconButton
      icon={isFolded ? ChevronRight : ChevronDown}
      size={15}
      label={isFolded ? "Unfold section" : "Fold section"}
      aria-expanded={!isFolded}
      onClick={() => cells.fold([cell], !isFolded)}
    />
  );
}

/** What stands for a folded section. It tells of a run or a failure in there. */
export function FoldedCells({ cell }: { cell: Cell }) {
  const { cells } = useNotebook();
  const section = cells.folds.has(cell) ? cells.folds.sectionOf(cell) : [];
  if (!section.length) return null;
  const statuses = section.map((each) => each.status.value);
  const status = (["running", "error", "stale"] as const).find((one) => statuses.includes(one));
  return (
    <button class="folded-cells" data-status={status} onClick={() => cells.fold([cell], false)}>
      {status && <span class="dot" />}
      {plural(section.length, "folded cell")}
      {status && ` · ${statuses.filter((one) => one === status).length} ${status}`}
    </button>
  );
}
