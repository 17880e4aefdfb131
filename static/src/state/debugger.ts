import { computed, signal, type Signal } from "@preact/signals";
import { dequal } from "dequal";
import type { DebugCommandPayload, DebugStatePayload } from "../protocol.generated";
import type { Cell } from "./cell";
import type { CellStore } from "./cellStore";
import type { Connection } from "./connection";
import type { RunQueue } from "./runs";

/** The server's run under the debugger, which every tab shares, and the commands for it. */
export class Debugger {
  /** That run, or the last one that this tab saw. */
  readonly state = signal<DebugStatePayload | null>(null);
  readonly isActive = computed(() => (this.state.value?.status ?? "ended") !== "ended");
  readonly isPaused = computed(() => this.state.value?.status === "paused");
  readonly frame = computed(() => this.state.value?.frames[this.state.value.frame] ?? null);

  constructor(
    private readonly socket: Connection["socket"],
    private readonly cells: CellStore,
    private readonly runs: RunQueue,
    private readonly panel: Signal<string | null>,
  ) {
    socket.listen({
      debug_state: (state) => this.receive(state),
      notebook_state: ({ running_cell_ids }) => {
        if (!running_cell_ids && this.isActive.peek()) this.state.value = null;
      },
    });
  }

  /** With `replay`, cells that have side effects may be run again for the cell's inputs. */
  start(cell: Cell, replay = false): void {
    const marked = this.cells.active.peek().filter((each) => each.breakpoints.peek().length);
    const breakpoints = Object.fromEntries(marked.map((c) => [c.id, c.breakpoints.peek()]));
    const payload = { cell_id: cell.id, breakpoints, replay };
    this.panel.value = "debugger";
    this.runs.enqueue({ type: "debug_start", payload }, cell);
  }

  toggleBreakpoint(cell: Cell, line: number): void {
    const old = cell.breakpoints.peek();
    const lines = old.includes(line) ? old.filter((other) => other !== line) : [...old, line];
    cell.breakpoints.value = lines;
    if (this.isActive.peek()) this.socket.send("debug_breakpoints", { cell_id: cell.id, lines });
  }

  send(action: DebugCommandPayload["action"], fields: { frame?: number; text?: string } = {}) {
    return this.socket.send("debug_command", { action, ...fields });
  }

  private receive(state: DebugStatePayload): void {
    const [before, frameBefore] = [
      this.isActive.peek() ? this.state.peek() : null,
      this.frame.peek(),
    ];
    this.state.value = state;
    for (const [id, lines] of Object.entries(state.breakpoints)) {
      const cell = this.cells.get(id);
      if (cell && !dequal(lines, before?.breakpoints[id])) cell.breakpoints.value = lines;
    }
    if (this.cells.editing && !before) return; // Another tab began it, and must not take the keys.
    if (!before) this.panel.value = "debugger";
    const frame = this.frame.peek();
    const cell = this.cells.get(frame?.cell_id);
    if (!frame || !cell || dequal(frame, frameBefore)) return;
    const above = cell.draft.text.peek().split("\n", frame.line - 1);
    const from = above.reduce((sum, line) => sum + line.length + 1, 0);
    this.cells.reveal(cell, { from, to: from });
  }
}
