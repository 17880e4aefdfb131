import { batch, computed, effect, signal } from "@preact/signals";
import { createContext } from "preact";
import { useContext } from "preact/hooks";
import { author } from "../preferences";
import type {
  AgentNotePayload,
  CellView,
  Graph,
  NotebookStatePayload,
  PresenceEntry,
} from "../protocol.generated";
import type { NotebookRoute } from "../router";
import { WidgetModels } from "../widgets/models";
import { Cell, type Caret } from "./cell";
import { Connection } from "./connection";
import { followFrames } from "./frames";
import { Runs } from "./runs";
import { Structure } from "./structure";
import { UnsentTyping } from "./unsent";

export type Settings = Omit<NotebookStatePayload, "cells" | "dag">;

/** An open notebook as this tab knows it. Each part is a signal, so a frame redraws little. */
export class Notebook {
  readonly path: string;
  readonly readOnly: boolean;
  readonly connection: Connection;
  readonly socket: Connection["socket"];
  readonly rest: Connection["rest"];
  readonly runs: Runs;
  readonly widgets: WidgetModels;
  readonly structure = new Structure(this);
  readonly unsent = new UnsentTyping(this);

  /** Null until the first snapshot. */
  readonly snapshot = signal<Settings | null>(null);
  readonly loaded = computed(() => this.snapshot.value !== null);
  readonly cells = signal<Cell[]>([]);
  readonly edges = signal<Graph["edges"]>([]);
  readonly others = signal<PresenceEntry[]>([]);
  readonly notes = signal<AgentNotePayload[]>([]);
  readonly selected = signal<Cell | null>(null);
  /** The id of the open side panel. */
  readonly panel = signal<string | null>(null);

  /** Without the variants that are switched off. */
  readonly activeCells = computed(() => {
    const groups = this.snapshot.value?.variant_groups ?? [];
    const members = groups.flatMap(({ mode, members }) => (mode === "switch" ? members : []));
    const off = new Set(members.filter((one) => !one.is_active).map((one) => one.cell_id));
    return this.cells.value.filter((cell) => !off.has(cell.id));
  });
  readonly environmentBusy = computed(
    () => this.snapshot.value?.environment_job?.status === "running",
  );

  private byId = new Map<string, Cell>();
  private readonly disposers: (() => void)[];

  constructor(route: NotebookRoute) {
    this.path = route.path;
    this.readOnly = route.page === "app";
    this.connection = new Connection(route, (opened) => this.load(opened));
    this.socket = this.connection.socket;
    this.rest = this.connection.rest;
    this.runs = new Runs(this);
    this.widgets = new WidgetModels(this.connection, this.readOnly);
    followFrames(this);
    this.disposers = [
      this.runs.keepDraining(),
      this.widgets.keepInStep(),
      this.unsent.keepOnLeaving(),
      this.connection.live.subscribe((live) => {
        if (live) this.cells.peek().forEach((cell) => cell.draft.resume());
      }),
      effect(() => {
        if (this.readOnly || !this.connection.live.value) return;
        const cell_id = this.selected.value?.id ?? null;
        this.socket.send("cell_focus", { cell_id, author: author.value || null });
      }),
    ];
    void this.connection.start();
  }

  /** For components, which are only drawn once there is a snapshot. */
  get settings(): Settings {
    return this.snapshot.value!;
  }

  cell(id: string | null | undefined): Cell | undefined {
    return id ? this.byId.get(id) : undefined;
  }

  load({ cells, dag, ...settings }: NotebookStatePayload): void {
    const first = !this.loaded.peek();
    batch(() => {
      this.snapshot.value = settings;
      this.edges.value = dag.edges;
      this.loadCells(cells);
      if (first) this.unsent.restore();
    });
  }

  /** Take in a reply or frame that holds some of the snapshot's fields. */
  merge({ cells, ...settings }: Partial<Settings> & { cells?: CellView[] }): void {
    batch(() => {
      if (this.loaded.peek()) this.snapshot.value = { ...this.snapshot.peek()!, ...settings };
      if (cells) this.loadCells(cells);
    });
  }

  /**
   * Replace a setting. The reply's cells are left aside: frames may have overtaken them, so the
   * socket is asked, whose snapshot is in step with its frames.
   */
  async configure(path: string, body: object): Promise<void> {
    await this.rest.put(path, body);
    this.sync();
  }

  sync(): void {
    this.socket.send("notebook_sync", {});
  }

  focus(cell: Cell | undefined, caret: Caret = "cell"): void {
    if (!cell) return;
    batch(() => {
      this.selected.value = cell;
      if (caret !== "cell") cell.editingProse.value = true;
      cell.caret.value = caret;
    });
  }

  neighbour(cell: Cell, step: 1 | -1): Cell | undefined {
    const cells = this.activeCells.peek();
    return cells[cells.indexOf(cell) + step];
  }

  saveAll(): void {
    for (const { draft } of this.cells.peek()) if (draft.dirty.peek()) draft.save();
  }

  close(): void {
    this.unsent.keep();
    this.disposers.forEach((dispose) => dispose());
    this.connection.stop();
  }

  private loadCells(views: CellView[]): void {
    const before = this.cells.peek();
    const cells = views.map((view) => {
      const known = this.byId.get(view.id);
      known?.replace(view);
      return known ?? new Cell(this, view);
    });
    this.byId = new Map(cells.map((cell) => [cell.id, cell]));
    for (const gone of before.filter((cell) => !this.byId.has(cell.id))) {
      this.unsent.rescue(gone);
      if (this.selected.peek() === gone) this.selected.value = null;
    }
    if (cells.length !== before.length || cells.some((cell, index) => cell !== before[index])) {
      this.cells.value = cells;
    }
  }
}

export const NotebookContext = createContext<Notebook | null>(null);

export function useNotebook(): Notebook {
  return useContext(NotebookContext)!;
}
