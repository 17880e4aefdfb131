import { dequal } from "dequal";
import { diagnostics } from "../preferences";
import type { LintReplyPayload } from "../protocol.generated";
import type { Notebook } from "../state/notebook";
import { toast } from "../ui/toasts";
import { ask } from "./ask";

const PAUSE_MS = 500;
const TIMEOUT_MS = 60_000;
const linted = new WeakSet<Notebook>();

/** From now on, check the notebook after each pause in its changes, one request at a time. */
export function startLinting(notebook: Notebook): void {
  if (linted.has(notebook)) return;
  linted.add(notebook);
  let timer = 0;
  let state: "idle" | "asking" | "outdated" = "idle";
  let knownProblem: string | null = null;

  function schedule(): void {
    clearTimeout(timer);
    if (state === "idle") timer = window.setTimeout(() => void check(), PAUSE_MS);
    else state = "outdated";
  }

  async function check(): Promise<void> {
    const hasCode = notebook.cells.all.peek().some((cell) => cell.draft.base.peek().source);
    if (!diagnostics.peek() || !hasCode) return show([]);
    state = "asking";
    const reply = await ask(notebook, "lint", {}, TIMEOUT_MS);
    const isOutdated = state !== "asking";
    state = "idle";
    if (isOutdated) schedule();
    if (!reply) return;
    show(reply.cells);
    if (reply.problem && reply.problem !== knownProblem) toast(reply.problem, { failed: true });
    knownProblem = reply.problem;
  }

  function show(found: LintReplyPayload["cells"]): void {
    const byId = new Map(found.map((one) => [one.cell_id, one]));
    for (const cell of notebook.cells.all.peek()) {
      const lint = byId.get(cell.id) ?? null;
      if (!dequal(lint, cell.lint.peek())) cell.lint.value = lint;
    }
  }

  // A run may install packages, and a local module may have been edited in another window.
  addEventListener("focus", schedule);
  notebook.disposers.push(
    notebook.socket.listen({
      dag_update: schedule,
      notebook_state: schedule,
      run_finished: schedule,
      environment_job_finished: schedule,
    }),
    diagnostics.subscribe(schedule),
    () => removeEventListener("focus", schedule),
    () => clearTimeout(timer),
  );
}
