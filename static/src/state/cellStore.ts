import { batch, computed, signal, type ReadonlySignal } from "@preact/signals";
import type { CellView, VariantGroupView } from "../protocol.generated";
import { Cell, type FocusTarget } from "./cell";
import type { Connection } from "./connection";
import type { Draft } from "./draft";

/** A notebook's cells in order, which of them is selected, and which is being typed in. */
export class CellStore {
  readonly all = signal<Cell[]>([]);
  readonly selected = signal<Cell | null>(null);
  /** All cells except the variants that are switched off. */
  readonly active = computed(() => {
    const switched = this.variantGroups.value.filter(({ mode }) => mode === "switch");
    const members = switched.flatMap((group) => group.members);
    const off = new Set(members.filter((one) => !one.is_active).map((one) => one.cell_id));
    return this.all.value.filter((cell) => !off.has(cell.id));
  });
  /** The cells on the page. A variant that is off stays while it is selected or unsaved. */
  readonly shown = computed(() => {
    const [all, active] = [this.all.value, this.active.value];
    if (active.length === all.length) return active;
    const on = new Set(active);
    return all.filter(
      (cell) => on.has(cell) || cell.selected.value || cell.drafts.some(({ dirty }) => dirty.value),
    );
  });
  /**
   * Whether keys are meant for a text field. It stays true if that field goes away, or has yet to
   * arrive, and until then no key is a command.
   */
  typing = false;
  /** The cell that holds that field. */
  editing: Cell | null = null;
  private byId = new Map<string, Cell>();

  constructor(
    private readonly connection: Connection,
    private readonly variantGroups: ReadonlySignal<VariantGroupView[]>,
  ) {}

  get(id: string | null | undefined): Cell | undefined {
    return id ? this.byId.get(id) : undefined;
  }

  neighbour(cell: Cell, step: 1 | -1): Cell | undefined {
    const cells = this.shown.peek();
    return cells[cells.indexOf(cell) + step];
  }

  focus(cell: Cell | undefined, target: FocusTarget = "cell"): void {
    if (!cell) return;
    this.setTyping(target !== "cell", cell);
    batch(() => {
      this.selected.value = cell;
      if (target !== "cell") cell.editingProse.value = true;
      cell.focusRequest.value = target;
    });
  }

  setTyping(typing: boolean, cell: Cell | null = null): void {
    this.typing = typing;
    this.editing = typing ? cell : null;
  }

  get drafts(): Draft[] {
    return this.all.peek().flatMap((cell) => cell.drafts);
  }

  saveAll(): void {
    for (const draft of this.drafts) if (draft.dirty.peek()) draft.save();
  }

  /** Match the server's list, keeping the `Cell` of each known id. Returns the removed cells. */
  load(views: CellView[]): Cell[] {
    const before = this.all.peek();
    const cells = views.map((view) => {
      const known = this.byId.get(view.id);
      // A cell that turns into prose keeps its editor open for whoever is typing in it.
      if (known && known === this.editing)
        known.editingProse.value ||= view.language === "markdown";
      known?.replace(view);
      return known ?? new Cell(view, this.connection, this.selected);
    });
    this.byId = new Map(cells.map((cell) => [cell.id, cell]));
    const removed = before.filter((cell) => !this.byId.has(cell.id));
    if (removed.some((cell) => cell === this.selected.peek())) this.selected.value = null;
    if (cells.length !== before.length || cells.some((cell, index) => cell !== before[index])) {
      this.all.value = cells;
    }
    return removed;
  }
}
