import { batch, computed, effect, signal, untracked, type ReadonlySignal } from "@preact/signals";
import type {
  CascadePromptPayload,
  CellErrorPayload,
  ClientFrame,
  ErrorPayload,
} from "../protocol.generated";
import { toast } from "../ui/toasts";
import type { Cell } from "./cell";
import type { CellStore } from "./cellStore";
import type { Connection } from "./connection";

type CellRun = "cell_execute" | "cell_execute_rerun" | "cell_execute_force";
type NotebookRun = "notebook_run_all" | "notebook_rerun_all" | "notebook_run_stale";

/** A run that the user asked for, as the frame that will start it. */
interface RunRequest {
  frame: ClientFrame;
  cell?: Cell;
  requestedAt: number;
  /** It was sent only to get the prompt that a refused run lacked. */
  seeksConsent?: boolean;
}

/** The queue of this tab's run requests. The server takes one run at a time and queues nothing. */
export class RunQueue {
  /** The cells of the run in progress, whoever started it. */
  readonly plan = signal<string[] | null>(null);
  /** The cells of `plan` that have ended. */
  readonly finished = signal(new Set<string>());
  /** The server's open question: whether to run a cell's stale upstream cells first. */
  readonly cascade = signal<(CascadePromptPayload & { requestedAt: number }) | null>(null);
  private readonly queue = signal<RunRequest[]>([]);
  private readonly awaitingReply = signal(false);
  private lastSent: RunRequest | null = null;
  /** The request behind the run in progress, if this tab made it, and that run's refusals. */
  private ownRun: { request: RunRequest; refusals: CellErrorPayload[] } | null = null;

  readonly busy = computed(() => this.plan.value !== null || this.queue.value.length > 0);
  readonly idle = computed(() => !this.busy.value && !this.awaitingReply.value);
  /** Ids of the cells whose turn is still to come. */
  readonly waiting = computed(() => {
    const planned = (this.plan.value ?? []).filter((id) => !this.finished.value.has(id));
    return new Set([...planned, ...this.queue.value.flatMap(({ cell }) => cell?.id ?? [])]);
  });

  constructor(
    private readonly connection: Connection,
    private readonly cells: CellStore,
    private readonly environmentBusy: ReadonlySignal<boolean>,
  ) {
    connection.socket.listen({
      notebook_state: ({ running_cell_ids: plan, cells }) => {
        const running = cells.find(({ status }) => status === "running");
        this.plan.value = plan;
        if (plan && running) {
          this.finished.value = new Set(plan.slice(0, Math.max(0, plan.indexOf(running.id))));
        }
      },
      run_started: ({ cell_ids }) => {
        const request = this.awaitingReply.peek() && this.lastSent;
        this.ownRun = request ? { request, refusals: [] } : null;
        this.plan.value = cell_ids;
        this.finished.value = new Set();
        this.cascade.value = null;
        this.awaitingReply.value = false;
      },
      cell_output: ({ cell_id }) => this.markFinished(cell_id),
      cell_error: (failure) => {
        this.markFinished(failure.cell_id);
        if (failure.error_code === "refused") this.ownRun?.refusals.push(failure);
      },
      run_finished: ({ success, cancelled }) => {
        this.plan.value = null;
        // As in Jupyter, cells queued behind a failure do not run.
        if (!success) this.queue.value = [];
        if (!cancelled) this.followUpRefusals();
        this.ownRun = null;
        this.cells.saveAll();
      },
      cascade_prompt: (prompt) => {
        this.cascade.value = { ...prompt, requestedAt: this.lastSent?.requestedAt ?? 0 };
        this.awaitingReply.value = false;
      },
    });
  }

  runCell(cell: Cell, type: CellRun = "cell_execute"): void {
    if (cell.language.peek() === "markdown") {
      cell.editingProse.value = false;
      cell.draft.save();
    } else if (type === "cell_execute" && this.cascade.peek()?.cell_id === cell.id) {
      this.acceptByShortcut();
    } else if (cell.draft.text.peek().trim()) {
      this.enqueue({ type, payload: { cell_id: cell.id } }, cell);
    }
  }

  runNotebook(type: NotebookRun): void {
    this.enqueue({ type, payload: {} });
  }

  /** Queue new values for a widget cell, merged with any that are still queued for it. */
  updateWidget(cell: Cell, changes: Record<string, unknown>): void {
    const queued = this.queue.peek().find((request) => request.cell === cell)?.frame;
    const values = { ...(queued?.type === "widget_update" && queued.payload.values), ...changes };
    this.enqueue({ type: "widget_update", payload: { cell_id: cell.id, values } }, cell);
  }

  answerCascade(answer: "all" | "target" | "cancel"): void {
    const prompt = this.cascade.peek();
    if (!prompt) return;
    const { cell_id, plan_id } = prompt;
    const frame: ClientFrame =
      answer === "all"
        ? { type: "cell_execute_cascade", payload: { cell_id, plan_id } }
        : { type: "cell_execute_force", payload: { cell_id } };
    const request = { frame, cell: this.cells.get(cell_id), requestedAt: Date.now() };
    batch(() => {
      this.queue.value = answer === "cancel" ? [] : [request, ...this.queue.peek()];
      this.cascade.value = null;
    });
  }

  /** Running a cell twice accepts its prompt, unless that would repeat a side effect. */
  acceptByShortcut(): void {
    if (!this.cascade.peek()?.side_effects) this.answerCascade("all");
  }

  stop(): void {
    this.clear();
    this.connection.socket.send("notebook_cancel", {});
  }

  /** Drop every request that has not started. */
  clear(): void {
    batch(() => {
      this.queue.value = [];
      this.cascade.value = null;
      this.awaitingReply.value = false;
    });
  }

  /** Queue the last request again if another run or a job started first. Returns whether it did. */
  requeueIfBusy({ code }: ErrorPayload): boolean {
    const lostRace =
      (code === "notebook_busy" && this.plan.peek() !== null) ||
      (code === "ENVIRONMENT_BUSY" && this.environmentBusy.peek());
    if (!lostRace || !this.lastSent) return false;
    this.queue.value = [this.lastSent, ...this.queue.peek()];
    this.lastSent = this.ownRun = null;
    this.awaitingReply.value = false;
    return true;
  }

  /** Send each request once the session is free and edits are saved. Returns a stop function. */
  start(): () => void {
    return effect(() => {
      if (!this.connection.live.value) {
        this.awaitingReply.value = false;
        return;
      }
      const next = this.queue.value[0];
      if (!next || this.plan.value || this.cascade.value || this.awaitingReply.value) return;
      if (this.environmentBusy.value) return;
      const saving = this.cells.all.value.some(
        ({ draft }) => draft.dirty.value && !draft.saveError.value,
      );
      untracked(() => (saving ? this.cells.saveAll() : this.send(next)));
    });
  }

  private send(request: RunRequest): void {
    const { frame, cell } = request;
    if (cell?.draft.dirty.peek()) {
      this.clear();
      toast("Not run, because the cell's text could not be saved.", { failed: true });
    } else if (this.connection.socket.send(frame.type, frame.payload)) {
      this.lastSent = request;
      this.queue.value = this.queue.peek().slice(1);
      this.awaitingReply.value = true;
    }
  }

  /** Get the prompt for a replay that lacked consent, or tell of a refusal that no cell shows. */
  private followUpRefusals(): void {
    if (!this.ownRun) return;
    const { request, refusals } = this.ownRun;
    const refused = refusals.find(({ refused_replay }) => refused_replay);
    const cell = refused && (request.cell ?? this.cells.get(refused.cell_id));
    if (cell && !request.seeksConsent && request.frame.type !== "widget_update") {
      // A plain run of a ready cell would be a cache hit.
      const type = cell.status.peek() === "ready" ? "cell_execute_rerun" : "cell_execute";
      const frame: ClientFrame = { type, payload: { cell_id: cell.id } };
      this.queue.value = [{ frame, cell, requestedAt: request.requestedAt, seeksConsent: true }];
      return;
    }
    const unseen = refusals.find(
      ({ cell_id }) => this.cells.get(cell_id)?.status.peek() === "ready",
    );
    if (unseen) toast(`Not run. ${unseen.error}`, { failed: true });
  }

  private enqueue(frame: ClientFrame, cell?: Cell): void {
    const others = this.queue.peek().filter((old) => old.cell !== cell);
    this.queue.value = [...others, { frame, cell, requestedAt: Date.now() }];
  }

  private markFinished(cellId: string): void {
    this.finished.value = new Set(this.finished.peek()).add(cellId);
  }
}
