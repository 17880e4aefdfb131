import type { ResultCause } from "../protocol.generated";
import { useNotebook } from "../state/notebook";

const LINES: Record<string, string> = { "+": "added", "-": "removed", "@": "muted" };

export function Causes({ causes, folded }: { causes: ResultCause[]; folded?: boolean }) {
  const { cells } = useNotebook();
  return (
    <ul class="result-causes">
      {causes.map(({ message, diff }) => (
        <li>
          {diff.length ? (
            <details open={!folded}>
              <summary>{cells.withLabels(message)}</summary>
              <Diff lines={diff} />
            </details>
          ) : (
            cells.withLabels(message)
          )}
        </li>
      ))}
    </ul>
  );
}

/** The lines of a unified diff. */
export function Diff({ lines }: { lines: string[] }) {
  return (
    <pre class="line-diff">
      {lines.map((line) => (
        <div class={LINES[line.charAt(0)]}>{line}</div>
      ))}
    </pre>
  );
}
