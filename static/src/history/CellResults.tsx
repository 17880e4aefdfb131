import { useContext, useState } from "preact/hooks";
import type { CellResultsReply, ResultEntry } from "../protocol.generated";
import { HostContext } from "../sandbox/host";
import type { Cell } from "../state/cell";
import { NotebookContext, useNotebook } from "../state/notebook";
import { Button } from "../ui/Button";
import { showDialog } from "../ui/dialogs";
import { plural } from "../ui/format";
import { useAsync, useDebounced } from "../ui/hooks";
import { Notice } from "../ui/Notice";
import { Causes } from "./Causes";
import { NumberChart } from "./NumberChart";
import { ResultComparison } from "./ResultComparison";
import { ResultFacts } from "./ResultFacts";
import "./history.css";

const PAGE = 50;
const MOST = 1000;

/** A cell's results, newest first, each with what differed from the one before. */
export default function CellResults({ cell }: { cell: Cell }) {
  const notebook = useNotebook();
  const loadHost = useContext(HostContext);
  const [limit, setLimit] = useState(PAGE);
  const { value, error } = useAsync(
    () => notebook.rest.get<CellResultsReply>(`${cell.path}/results`, { limit }),
    [limit, useDebounced(cell.lastRun.value, 100)],
  );
  if (error) return <Notice tone="error">{error}</Notice>;
  if (!value) return <progress />;
  const { results, charted, total } = value;
  if (!total) return <p class="empty">Run the cell, and its results appear here.</p>;

  /** The first result has none before it, so it is compared with the one after. */
  function compare(result: ResultEntry) {
    const place = Math.min(results.indexOf(result), results.length - 2);
    showDialog(
      <NotebookContext.Provider value={notebook}>
        <HostContext.Provider value={loadHost}>
          <ResultComparison
            cell={cell}
            results={results}
            initial={{ before: results[place + 1]!.id, after: results[place]!.id }}
          />
        </HostContext.Provider>
      </NotebookContext.Provider>,
    );
  }
  return (
    <>
      {charted.length > 0 && <NumberChart names={charted} results={results} onPick={compare} />}
      <ul class="results" aria-label="Results">
        {results.map((result) => (
          <li key={result.id} class="entry">
            <header>
              <ResultFacts result={result} />
              {results.length > 1 && (
                <Button
                  tone="quiet"
                  aria-label={`Compare result ${result.number}`}
                  onClick={() => compare(result)}
                >
                  Compare
                </Button>
              )}
            </header>
            {result.summary && (
              <code class="clipped" title={result.summary}>
                {result.summary}
              </code>
            )}
            <Causes causes={result.causes} folded />
          </li>
        ))}
      </ul>
      {results.length < total && limit < MOST && (
        <Button onClick={() => setLimit(MOST)}>
          Show {plural(Math.min(total, MOST) - results.length, "earlier result")}
        </Button>
      )}
    </>
  );
}
