import type { CausalityDetail } from "../protocol.generated";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";

/**
 * Why a cell's result no longer holds, as a link to the cause. It sits in the header, so that the
 * layout does not shift when an edit above makes the cell stale.
 */
export function StaleCause({ cell }: { cell: Cell }) {
  const notebook = useNotebook();
  const { causality, status } = cell.view.value;
  const causes = (causality?.details ?? []).filter(
    ({ type, cell_id }) => type !== "source_changed" || (cell_id && cell_id !== cell.id),
  );
  const [first] = causes;
  if (!first || status === "running") return null;

  /** The cause's message, with the cell's label in place of its id. */
  function describe({ message, cell_id }: CausalityDetail): string {
    const label = notebook.cells.get(cell_id)?.label.value;
    const at = message.toLowerCase().indexOf(`cell ${cell_id}`.toLowerCase()) + "cell ".length;
    if (!label || at < "cell ".length) return message;
    return `${message.slice(0, at)}“${label}”${message.slice(at + cell_id!.length)}`;
  }

  const origin = notebook.cells.get(first.cell_id);
  const text = describe(first) + (causes.length > 1 ? ` (+${causes.length - 1})` : "");
  const shared = { class: "cell-cause clipped", title: causes.map(describe).join("\n") };
  return origin && origin !== cell ? (
    <button {...shared} onClick={() => notebook.cells.focus(origin)}>
      {text}
    </button>
  ) : (
    <span {...shared}>{text}</span>
  );
}
