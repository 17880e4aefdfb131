import type { Edge } from "../protocol.generated";

export interface Link {
  from: number;
  to: number;
  lane: number;
}

/**
 * Routes edges beside a list of cells, as a commit graph does. All edges from one cell share a
 * lane, and short runs get the inner lanes, so that few lines cross.
 */
export function routeEdges(ids: string[], edges: Edge[]): Link[] {
  const rows = new Map(ids.map((id, row) => [id, row]));
  const readers = new Map<number, Set<number>>();
  for (const edge of edges) {
    const [from, to] = [rows.get(edge.from_cell_id), rows.get(edge.to_cell_id)];
    if (from === undefined || to === undefined) continue;
    readers.set(from, (readers.get(from) ?? new Set<number>()).add(to));
  }
  const runs = [...readers]
    .map(([from, to]) => ({ from, to, top: Math.min(from, ...to), end: Math.max(from, ...to) }))
    .sort((a, b) => a.end - a.top - (b.end - b.top));

  const lanes: (typeof runs)[] = [];
  return runs.flatMap((run) => {
    const isFree = (taken: typeof runs) => taken.every((o) => o.end <= run.top || o.top >= run.end);
    const free = lanes.findIndex(isFree);
    const lane = free < 0 ? lanes.push([]) - 1 : free;
    lanes[lane]!.push(run);
    return [...run.to].map((to) => ({ from: run.from, to, lane }));
  });
}
