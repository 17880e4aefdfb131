import { computed, type ReadonlySignal, type Signal } from "@preact/signals";
import type { Cell } from "./cell";

/** Which headings are folded. A section runs up to the next heading of its level or a higher one. */
export class Folds {
  /** Each cell that is folded away, with the folded headings that it is under. */
  readonly hidden = computed(() => {
    const [folded, hidden] = [new Set(this.ids.value), new Map<Cell, Cell[]>()];
    let above: Cell[] = [];
    for (const cell of folded.size ? this.cells.value : []) {
      const level = cell.level.value;
      if (level < Infinity) above = above.filter((heading) => heading.level.value < level);
      if (above.length) hidden.set(cell, above);
      if (level < Infinity && folded.has(cell.id)) above = [...above, cell];
    }
    return hidden;
  });

  constructor(
    private readonly cells: ReadonlySignal<Cell[]>,
    private readonly ids: Signal<string[]>,
  ) {}

  has(cell: Cell): boolean {
    return this.ids.value.includes(cell.id);
  }

  sectionOf(heading: Cell): Cell[] {
    return [...this.hidden.value].flatMap(([cell, above]) => (above.includes(heading) ? cell : []));
  }

  set(headings: Cell[], folded: boolean): void {
    const [ids, chosen] = [this.ids.peek(), headings.map(({ id }) => id)];
    const others = ids.filter((id) => !chosen.includes(id));
    if (folded || others.length < ids.length)
      this.ids.value = [...others, ...(folded ? chosen : [])];
  }

  /** Unfold whatever hides a cell. */
  uncover(cell: Cell): void {
    this.set(this.hidden.peek().get(cell) ?? [], false);
  }
}
