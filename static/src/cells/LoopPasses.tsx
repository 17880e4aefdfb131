import { useState } from "preact/hooks";
import type { IterationsReply, LoopAnnotation, LoopPass } from "../protocol.generated";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { BrowseButton } from "../table/TableViewer";
import { duration, plural, typeAndShape } from "../ui/format";
import { useAsync } from "../ui/hooks";

const PAGE = 100;
const MAX_VARIABLES = 8;

/** The passes of a loop cell's last run, and why it ended. Nothing for any other cell. */
export function LoopPasses({ cell }: { cell: Cell }) {
  const { annotations, status, error, interruption } = cell.view.value;
  // An idle cell's annotations may not be those that its last run had.
  const hasRun = status !== "running" && (status !== "idle" || error || interruption);
  if (!annotations.loop || !hasRun || cell.outputHidden.value) return null;
  return <Passes cell={cell} loop={annotations.loop} />;
}

function Passes({ cell, loop }: { cell: Cell; loop: LoopAnnotation }) {
  const { rest } = useNotebook();
  const [last, setLast] = useState(PAGE);
  const { value: run } = useAsync(
    () => rest.get<IterationsReply>(`${cell.path}/iterations`, { last }),
    [last, cell.view.value],
  );
  if (!run?.ending) return null;

  const reason = {
    until: `Ended because ${loop.until_expr} held.`,
    max_iter: `Ended at max_iter${loop.until_expr ? `, before ${loop.until_expr} held` : ""}.`,
    failed: `Pass ${run.count} failed.`,
    stopped: `Stopped in pass ${run.count}.`,
  }[run.ending];
  const written = run.passes.flatMap(({ variables }) => Object.keys(variables));
  const names = [...new Set([loop.carry ?? "", ...written])].slice(0, MAX_VARIABLES);
  return (
    <details class="passes">
      <summary>
        {run.count === 1 ? "1 pass" : `${run.count.toLocaleString()} passes`}. {reason}
      </summary>
      {run.count > last && (
        <button class="link" onClick={() => setLast(last * 4)}>
          Show more of the {plural(run.count - last, "earlier one")}
        </button>
      )}
      <div class="grid-scroller">
        <table class="grid">
          <thead>
            <tr>
              {["Pass", ...names, "Time"].map((name) => (
                <th scope="col">{name}</th>
              ))}
            </tr>
          </thead>
          <tbody>
            {run.passes.map((pass) => (
              <Row key={pass.iteration} cell={cell} names={names} pass={pass} />
            ))}
          </tbody>
        </table>
      </div>
    </details>
  );
}

function Row({ cell, names, pass }: { cell: Cell; names: string[]; pass: LoopPass }) {
  const { iteration, variables, table_uri, duration_ms } = pass;
  return (
    <tr>
      <th scope="row">{iteration}</th>
      {names.map((name, index) => {
        const value = variables[name];
        return (
          <td title={value?.text}>
            {value && (value.text || typeAndShape(value))}
            {index === 0 && table_uri && (
              <BrowseButton cell={cell} uri={table_uri} title={`${name} after pass ${iteration}`} />
            )}
          </td>
        );
      })}
      <td>{duration(duration_ms)}</td>
    </tr>
  );
}
