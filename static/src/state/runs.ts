import { batch, computed, effect, signal, untracked } from "@preact/signals";
import type { CascadePromptPayload, ClientFrame, ErrorPayload } from "../protocol.generated";
import { toast } from "../ui/toasts";
import type { Cell } from "./cell";
import type { Notebook } from "./notebook";

type CellRun = "cell_execute" | "cell_execute_rerun" | "cell_execute_force";
type NotebookRun = "notebook_run_all" | "notebook_rerun_all" | "notebook_run_stale";

interface Request {
  frame: ClientFrame;
  cell?: Cell;
  madeAt: number;
}

/** The server takes one run at a time and queues nothing, so the queue is here. */
export class Runs {
  /** The cells of the run in progress, whoever started it. */
  readonly plan = signal<string[] | null>(null);
  readonly finished = signal(new Set<string>());
  readonly cascade = signal<(CascadePromptPayload & { askedAt: number }) | null>(null);
  private readonly queue = signal<Request[]>([]);
  private readonly awaitingAnswer = signal(false);
  private last: Request | null = null;

  readonly busy = computed(() => this.plan.value !== null || this.queue.value.length > 0);
  readonly idle = computed(() => !this.busy.value && !this.awaitingAnswer.value);
  /** Ids of the cells whose turn is still to come. */
  readonly waiting = computed(() => {
    const planned = (this.plan.value ?? []).filter((id) => !this.finished.value.has(id));
    return new Set([...planned, ...this.queue.value.flatMap(({ cell }) => cell?.id ?? [])]);
  });

  constructor(private readonly notebook: Notebook) {
    notebook.socket.listen({
      notebook_state: ({ running_cell_ids: plan, cells }) => {
        const running = cells.find(({ status }) => status === "running");
        this.plan.value = plan;
        if (plan && running) {
          this.finished.value = new Set(plan.slice(0, Math.max(0, plan.indexOf(running.id))));
        }
      },
      run_started: ({ cell_ids }) => {
        this.plan.value = cell_ids;
        this.finished.value = new Set();
        this.cascade.value = null;
        this.awaitingAnswer.value = false;
      },
      cell_output: ({ cell_id }) => this.markFinished(cell_id),
      cell_error: ({ cell_id }) => this.markFinished(cell_id),
      run_finished: ({ success }) => {
        this.plan.value = null;
        // As in Jupyter, cells queued behind a failure do not run.
        if (!success) this.queue.value = [];
        notebook.saveAll();
      },
      cascade_prompt: (prompt) => {
        this.cascade.value = { ...prompt, askedAt: this.last?.madeAt ?? 0 };
        this.awaitingAnswer.value = false;
      },
    });
  }

  runCell(cell: Cell, type: CellRun = "cell_execute"): void {
    if (cell.language.peek() === "markdown") {
      cell.editingProse.value = false;
      cell.draft.save();
    } else if (type === "cell_execute" && this.cascade.peek()?.cell_id === cell.id) {
      this.answerCascade("all");
    } else if (cell.draft.text.peek().trim()) {
      this.enqueue({ type, payload: { cell_id: cell.id } }, cell);
    }
  }

  runNotebook(type: NotebookRun): void {
    this.enqueue({ type, payload: {} });
  }

  /** Changes that pile up behind a run go as one. */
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
    const request = { frame, cell: this.notebook.cell(cell_id), madeAt: Date.now() };
    batch(() => {
      this.queue.value = answer === "cancel" ? [] : [request, ...this.queue.peek()];
      this.cascade.value = null;
    });
  }

  stop(): void {
    this.abandon();
    this.notebook.socket.send("notebook_cancel", {});
  }

  abandon(): void {
    batch(() => {
      this.queue.value = [];
      this.cascade.value = null;
      this.awaitingAnswer.value = false;
    });
  }

  /** A request that lost a race with another run or a job waits its turn again. */
  requeue({ code }: ErrorPayload): boolean {
    const lostRace =
      (code === "notebook_busy" && this.plan.peek() !== null) ||
      (code === "ENVIRONMENT_BUSY" && this.notebook.environmentBusy.peek());
    if (!lostRace || !this.last) return false;
    this.queue.value = [this.last, ...this.queue.peek()];
    this.last = null;
    this.awaitingAnswer.value = false;
    return true;
  }

  /** Sends the next request whenever the session is free and all typing has been saved. */
  keepDraining(): () => void {
    const { connection, environmentBusy, cells } = this.notebook;
    return effect(() => {
      if (!connection.live.value) return void (this.awaitingAnswer.value = false);
      const next = this.queue.value[0];
      if (!next || this.plan.value || this.cascade.value || this.awaitingAnswer.value) return;
      if (environmentBusy.value) return;
      const saving = cells.value.some(({ draft }) => draft.dirty.value && !draft.obstacle.value);
      untracked(() => (saving ? this.notebook.saveAll() : this.send(next)));
    });
  }

  private send(request: Request): void {
    const { frame, cell } = request;
    if (cell?.draft.dirty.peek()) {
      this.abandon();
      toast("Not run, because the cell's text could not be saved.", { failed: true });
    } else if (this.notebook.socket.send(frame.type, frame.payload)) {
      this.last = request;
      this.queue.value = this.queue.peek().slice(1);
      this.awaitingAnswer.value = true;
    }
  }

  private enqueue(frame: ClientFrame, cell?: Cell): void {
    const others = this.queue.peek().filter((old) => old.cell !== cell);
    this.queue.value = [...others, { frame, cell, madeAt: Date.now() }];
  }

  private markFinished(cellId: string): void {
    this.finished.value = new Set(this.finished.peek()).add(cellId);
  }
}
