import { useMemo } from "preact/hooks";
import { shade } from "../cells/CellStatus";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { moveFocus } from "../ui/focus";
import { classes } from "../ui/format";
import { routeEdges, type Link } from "./lanes";
import "./graph.css";

const ROW = 32;
const MAX_WIDTH = 130;

/** The DAG in notebook order, under its headings. The selected cell's inputs and readers stand out. */
export function GraphPanel() {
  const notebook = useNotebook();
  const cells = notebook.activeCells.value.filter(
    (cell) => cell.language.value !== "markdown" || headingOf(cell),
  );
  const edges = notebook.edges.value;
  const ids = cells.map(({ id }) => id);
  const links = useMemo(() => routeEdges(ids, edges), [ids.join(), edges]);
  if (!cells.length) return <p class="empty">Cells appear here, joined by the names they share.</p>;

  const lanes = links.reduce((most, { lane }) => Math.max(most, lane + 1), 1);
  const gap = Math.min(14, MAX_WIDTH / lanes);
  const width = lanes * gap + 12;
  const chosen = notebook.selected.value;
  const selected = chosen ? cells.indexOf(chosen) : -1;
  const relation = ({ from, to }: Link) =>
    to === selected ? "input" : from === selected ? "reader" : undefined;
  const inputs = (cell: Cell) =>
    cell === chosen ? edges.filter((edge) => edge.to_cell_id === cell.id) : [];

  return (
    <div class="graph" style={{ "--row": `${ROW}px` }}>
      <svg width={width} height={cells.length * ROW} aria-hidden="true">
        {links
          .toSorted((a, b) => Number(!!relation(a)) - Number(!!relation(b)))
          .map((link) => (
            <path class={relation(link)} d={outline(link, width, gap)} />
          ))}
      </svg>
      <div class="graph-cells" onKeyDown={(event) => moveFocus(event, "ArrowUp", "ArrowDown")}>
        {cells.map((cell) => (
          <Node
            key={cell.id}
            cell={cell}
            reads={inputs(cell)
              .map((e) => e.variable)
              .join(", ")}
          />
        ))}
      </div>
    </div>
  );
}

function headingOf({ language, draft }: Cell): string | undefined {
  if (language.value !== "markdown") return undefined;
  return /^#{1,3} +(.+)/m.exec(draft.base.value.source)?.[1];
}

function outline({ from, to, lane }: Link, right: number, gap: number): string {
  const [top, end] = [Math.min(from, to), Math.max(from, to)].map((row) => (row + 0.5) * ROW);
  const x = right - 8 - (lane + 1) * gap;
  const bend = 8;
  return `M${right} ${top}H${x + bend}q${-bend} 0 ${-bend} ${bend}V${end! - bend}q0 ${bend} ${bend} ${bend}H${right}`;
}

function Node({ cell, reads }: { cell: Cell; reads: string }) {
  const view = cell.view.value;
  const heading = headingOf(cell);
  return (
    <button
      class={classes("graph-node", cell.selected.value && "selected")}
      data-status={shade(view)}
      onClick={() => cell.notebook.focus(cell)}
    >
      {heading ? (
        <strong class="clipped">{heading}</strong>
      ) : (
        <>
          <i class="dot" role="img" aria-label={shade(view)} />
          <code class="clipped">{cell.label}</code>
        </>
      )}
      {reads && <small class="clipped">reads {reads}</small>}
    </button>
  );
}
