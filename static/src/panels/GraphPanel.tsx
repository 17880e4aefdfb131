import { useMemo } from "preact/hooks";
import { displayStatus } from "../cells/CellStatus";
import type { Edge } from "../protocol.generated";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { moveFocus } from "../ui/focus";
import { classes } from "../ui/format";
import "./graph.css";

const ROW = 32;
const MAX_WIDTH = 130;

/** The DAG in notebook order, under its headings. The selected cell's inputs and readers stand out. */
export function GraphPanel() {
  const notebook = useNotebook();
  const cells = notebook.cells.active.value.filter(
    (cell) => cell.language.value !== "markdown" || headingOf(cell),
  );
  const edges = notebook.edges.value;
  const ids = cells.map(({ id }) => id);
  const routed = useMemo(() => routeEdges(ids, edges), [ids.join(), edges]);
  if (!cells.length) return <p class="empty">Cells appear here, joined by the names they share.</p>;

  const lanes = routed.reduce((most, { lane }) => Math.max(most, lane + 1), 1);
  const gap = Math.min(14, MAX_WIDTH / lanes);
  const width = lanes * gap + 12;
  const chosen = notebook.cells.selected.value;
  const selected = chosen ? cells.indexOf(chosen) : -1;
  const relation = ({ from, to }: RoutedEdge) => {
    if (to === selected) return "input";
    return from === selected ? "reader" : undefined;
  };
  const inputs = (cell: Cell) =>
    cell === chosen ? edges.filter((edge) => edge.to_cell_id === cell.id) : [];

  return (
    <div class="graph" style={{ "--row": `${ROW}px` }}>
      <svg width={width} height={cells.length * ROW} aria-hidden="true">
        {routed
          .toSorted((a, b) => Number(!!relation(a)) - Number(!!relation(b)))
          .map((edge) => (
            <path class={relation(edge)} d={svgPath(edge, width, gap)} />
          ))}
      </svg>
      <div class="graph-cells" onKeyDown={(event) => moveFocus(event, "ArrowUp", "ArrowDown")}>
        {cells.map((cell) => (
          <GraphNode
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

function headingOf({ headings }: Cell): string | undefined {
  return headings.value.find(({ level }) => level <= 3)?.text;
}

function svgPath({ from, to, lane }: RoutedEdge, right: number, gap: number): string {
  const [top, end] = [Math.min(from, to), Math.max(from, to)].map((row) => (row + 0.5) * ROW);
  const x = right - 8 - (lane + 1) * gap;
  const bend = 8;
  return `M${right} ${top}H${x + bend}q${-bend} 0 ${-bend} ${bend}V${end! - bend}q0 ${bend} ${bend} ${bend}H${right}`;
}

function GraphNode({ cell, reads }: { cell: Cell; reads: string }) {
  const notebook = useNotebook();
  const view = cell.view.value;
  const heading = headingOf(cell);
  return (
    <button
      class={classes("graph-node", cell.selected.value && "selected")}
      data-status={displayStatus(view)}
      onClick={() => notebook.cells.focus(cell)}
    >
      {heading ? (
        <strong class="clipped">{heading}</strong>
      ) : (
        <>
          <i class="dot" role="img" aria-label={displayStatus(view)} />
          <code class="clipped">{cell.label}</code>
        </>
      )}
      {reads && <small class="clipped">reads {reads}</small>}
    </button>
  );
}

/** An edge between two rows of the list, and the lane that it is drawn in. */
interface RoutedEdge {
  from: number;
  to: number;
  lane: number;
}

/**
 * Routes edges beside a list of cells, as a commit graph does. All edges from one cell share a
 * lane, and short spans get the inner lanes, so that few lines cross.
 */
function routeEdges(ids: string[], edges: Edge[]): RoutedEdge[] {
  const rows = new Map(ids.map((id, row) => [id, row]));
  const readers = new Map<number, Set<number>>();
  for (const edge of edges) {
    const [from, to] = [rows.get(edge.from_cell_id), rows.get(edge.to_cell_id)];
    if (from === undefined || to === undefined) continue;
    readers.set(from, (readers.get(from) ?? new Set<number>()).add(to));
  }
  const spans = [...readers]
    .map(([from, to]) => ({ from, to, top: Math.min(from, ...to), end: Math.max(from, ...to) }))
    .sort((a, b) => a.end - a.top - (b.end - b.top));

  const lanes: (typeof spans)[] = [];
  return spans.flatMap((span) => {
    const isFree = (taken: typeof spans) =>
      taken.every((o) => o.end <= span.top || o.top >= span.end);
    if (!lanes.some(isFree)) lanes.push([]);
    const lane = lanes.findIndex(isFree);
    lanes[lane]!.push(span);
    return [...span.to].map((to) => ({ from: span.from, to, lane }));
  });
}
