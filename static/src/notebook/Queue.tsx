import { ListOrdered, X } from "lucide-preact";
import { CellLink } from "../cells/CellLink";
import type { QueuedRun } from "../protocol.generated";
import { useNotebook, type Notebook } from "../state/notebook";
import { IconButton } from "../ui/Button";
import { ago, duration } from "../ui/format";
import { Menu } from "../ui/Menu";
import { Notice } from "../ui/Notice";
import { LONG_RUN_MS, OUTCOMES } from "./alerts";

function describe({ cells }: Notebook, { kind, cell_id }: QueuedRun): string {
  if (!cell_id) return kind === "stale" ? "Run stale" : "Run all";
  const label = cells.get(cell_id)?.label.peek() ?? cell_id;
  return kind === "tests" ? `Tests of ${label}` : label;
}

/** The runs that wait on the server, each of which can be taken off. */
export function QueueMenu() {
  const notebook = useNotebook();
  const queued = notebook.runs.queued.value;
  if (!queued.length) return null;
  const entries = () =>
    queued.map((run) => ({
      label: `Take off the queue: ${describe(notebook, run)}`,
      keys: [],
      run: () => notebook.runs.dequeue(run),
    }));
  return <Menu icon={ListOrdered} label={`${queued.length} queued`} groups={() => [entries()]} />;
}

/** How the last run ended, for a user who did not see it or who had more queued. */
export function RunEndingNotice() {
  const notebook = useNotebook();
  const { ending } = notebook.runs;
  if (!ending.value) return null;
  const { outcome, reason, cell_id, duration_ms, finished_at, not_run } = ending.value;
  if (duration_ms < LONG_RUN_MS && outcome !== "stopped" && !not_run.length) return null;
  return (
    <Notice
      tone={outcome === "ok" ? "info" : "warn"}
      actions={<IconButton icon={X} label="Dismiss" onClick={() => (ending.value = null)} />}
    >
      The last run {OUTCOMES[outcome].toLowerCase()} {ago(finished_at * 1000)}, after{" "}
      {duration(duration_ms)}
      {cell_id && (
        <>
          , at <CellLink id={cell_id} />
        </>
      )}
      . <span class="reason">{reason.split("\n")[0]!.slice(0, 200)}</span>
      {not_run.length > 0 && (
        <p>Queued, and not run: {not_run.map((run) => describe(notebook, run)).join("; ")}.</p>
      )}
    </Notice>
  );
}
