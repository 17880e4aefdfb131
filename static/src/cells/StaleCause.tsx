import type { CausalityDetail } from "../protocol.generated";
import type { Cell } from "../state/cell";

/**
 * Why a cell's result no longer holds, as a link to the cause. It sits in the header, so that an
 * edit above does not push the page about.
 */
export function StaleCause({ cell }: { cell: Cell }) {
  const { notebook } = cell;
  const { causality, status } = cell.view.value;
  const causes = (causality?.details ?? []).filter(
    ({ type, cell_id }) => type !== "source_changed" || (cell_id && cell_id !== cell.id),
  );
  const [first] = causes;
  if (!first || status === "running") return null;

  /** Ids mean nothing to a reader. */
  function words({ message, cell_id }: CausalityDetail): string {
    const label = notebook.cell(cell_id)?.label.value;
    const at = message.toLowerCase().indexOf(`cell ${cell_id}`.toLowerCase()) + "cell ".length;
    if (!label || at < "cell ".length) return message;
    return `${message.slice(0, at)}“${label}”${message.slice(at + cell_id!.length)}`;
  }

  const origin = notebook.cell(first.cell_id);
  const text = words(first) + (causes.length > 1 ? ` (+${causes.length - 1})` : "");
  const shared = { class: "cell-cause clipped", title: causes.map(words).join("\n") };
  return origin && origin !== cell ? (
    <button {...shared} onClick={() => notebook.focus(origin)}>
      {text}
    </button>
  ) : (
    <span {...shared}>{text}</span>
  );
}
