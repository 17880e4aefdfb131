import { useEffect, useState } from "preact/hooks";
import type { CellView } from "../protocol.generated";
import type { Cell } from "../state/cell";
import { duration } from "../ui/format";

const VOLATILE = "It used the network, the clock or input(), so running it skips the cache.";

export function CellStatus({ cell }: { cell: Cell }) {
  const view = cell.view.value;
  const status = view.status !== "running" && cell.queued.value ? "queued" : view.status;
  const progress = cell.progress.value;
  return (
    <span class="cell-status" data-status={shade(view, status)}>
      {progress && (
        <>
          <progress value={progress.done} max={progress.total} />
          {`${progress.label} ${progress.done} of ${progress.total} · `}
        </>
      )}
      {view.volatile && status === "ready" && <span title={VOLATILE}>volatile ·</span>}
      {view.remote_worker && `on ${view.remote_worker} · `}
      {status === "running" ? <Elapsed since={cell.startedAt} /> : words(view, status)}
      <i class="dot" role="img" aria-label={status} />
    </span>
  );
}

/** The server calls a cell idle once its own source changes. To a reader, that is stale too. */
export function shade(view: CellView, status: string = view.status): string {
  return status === "idle" && view.causality ? "stale" : status;
}

function words({ cache_hit, duration_ms, causality }: CellView, status: string): string {
  const time = duration_ms === null ? "" : duration(duration_ms);
  if (status === "ready") return cache_hit ? "cached" : time;
  if (status === "error") return time ? `failed after ${time}` : "failed";
  if (status !== "idle") return status;
  return causality ? (causality.reason === "self" ? "edited" : "stale") : "not run";
}

function Elapsed({ since }: { since: number }) {
  const [now, setNow] = useState(since);
  useEffect(() => {
    const timer = setInterval(() => setNow(Date.now()), 200);
    return () => clearInterval(timer);
  }, []);
  return <>{now - since < 1000 ? "running" : duration(now - since)}</>;
}
