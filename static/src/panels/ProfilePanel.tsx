import { useEffect, useState } from "preact/hooks";
import { CellLink } from "../cells/CellLink";
import type { ProfilingSummaryPayload } from "../protocol.generated";
import { useNotebook } from "../state/notebook";
import { bytes, duration } from "../ui/format";
import { Section } from "./Section";

const MAX_ROWS = 50;

export function ProfilePanel() {
  const { socket, connection } = useNotebook();
  const [summary, setSummary] = useState<ProfilingSummaryPayload | null>(null);
  useEffect(() => {
    const ask = () => socket.send("profiling_request", {});
    ask();
    return socket.listen({ profiling_summary: setSummary, run_finished: ask });
  }, [connection.live.value]);
  if (!summary) return null;

  const slowest = summary.cell_profiles
    .filter(({ duration_ms, execution_count }) => duration_ms || execution_count)
    .toSorted((a, b) => b.duration_ms - a.duration_ms)
    .slice(0, MAX_ROWS);
  const figures = {
    "Time running": duration(summary.total_execution_ms),
    "Saved by the cache": duration(summary.cache_savings_ms),
    "Cache hits": `${summary.cache_hits} of ${summary.cache_hits + summary.cache_misses}`,
    Stored: bytes(summary.total_artifact_bytes),
  };
  return (
    <>
      <dl class="figures">
        {Object.entries(figures).map(([name, value]) => (
          <div>
            <dt>{name}</dt>
            <dd>{value}</dd>
          </div>
        ))}
      </dl>
      <Section title="Slowest cells">
        {!slowest.length && <p class="muted">Nothing has run yet.</p>}
        <ul>
          {slowest.map(({ cell_id, duration_ms, cache_hit }) => (
            <li key={cell_id} class="entry">
              <div class="entry-line">
                <code class="entry-name">
                  <CellLink id={cell_id} />
                </code>
                <span class="entry-detail">
                  {cache_hit && "cached · "}
                  {duration(duration_ms)}
                </span>
              </div>
              <progress value={duration_ms} max={slowest[0]!.duration_ms || 1} />
            </li>
          ))}
        </ul>
      </Section>
    </>
  );
}
