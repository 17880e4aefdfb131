import { useState } from "preact/hooks";
import { Bundle } from "../outputs/Bundle";
import type { ComparisonReply, ResultEntry, ValueDifference } from "../protocol.generated";
import { CellIdContext } from "../sandbox/host";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { Dialog } from "../ui/dialogs";
import { useAsync } from "../ui/hooks";
import { Notice } from "../ui/Notice";
import { Causes, Diff } from "./Causes";
import { parametersOf, ResultFacts } from "./ResultFacts";
import { TableChanges } from "./TableChanges";

const SIDES = [
  ["before", "Before"],
  ["after", "After"],
] as const;

interface Props {
  cell: Cell;
  results: ResultEntry[];
  initial: { before: string; after: string };
}

/** A dialog in which any two of a cell's results are compared. */
export function ResultComparison({ cell, results, initial }: Props) {
  const { rest } = useNotebook();
  const [query, setQuery] = useState({ ...initial, key: "" });
  const { value, error, loading } = useAsync(
    () => rest.get<ComparisonReply>(`${cell.path}/results/diff`, { ...query, rows: 50 }),
    [query],
  );
  const hasTable = value?.differences.some(({ table }) => table);
  return (
    <Dialog title={`Results of ${cell.label.value}`} variant="wide">
      <div class="result-comparison" aria-busy={loading}>
        <div class="sides">
          {SIDES.map(([side, label]) => (
            <div>
              <select
                aria-label={label}
                value={query[side]}
                onChange={(event) => setQuery({ ...query, [side]: event.currentTarget.value })}
              >
                {results.map((result) => (
                  <option value={result.id}>{optionText(result)}</option>
                ))}
              </select>
              {value?.[side].id === query[side] && <ResultFacts result={value[side]} />}
            </div>
          ))}
        </div>
        {(hasTable || query.key) && (
          <input
            aria-label="Match rows by"
            placeholder="Match rows by these columns, as A, B"
            spellcheck={false}
            onChange={(event) => setQuery({ ...query, key: event.currentTarget.value.trim() })}
          />
        )}
        {loading && <progress />}
        {error && <Notice tone="error">{error}</Notice>}
        {value && !error && (
          <CellIdContext.Provider value={cell.id}>
            <Findings key={value.before.id + value.after.id} comparison={value} />
          </CellIdContext.Provider>
        )}
      </div>
    </Dialog>
  );
}

function optionText(result: ResultEntry): string {
  const time = new Date(result.created_at).toLocaleString(undefined, {
    dateStyle: "short",
    timeStyle: "short",
  });
  const parts = [`#${result.number}`, time, parametersOf(result), result.summary.slice(0, 40)];
  return parts.filter(Boolean).join(" · ");
}

function Findings({ comparison }: { comparison: ComparisonReply }) {
  const { causes, differences, unchanged, notes } = comparison;
  return (
    <>
      {notes.map((note) => (
        <Notice tone="info">{note}</Notice>
      ))}
      {causes.length > 0 && (
        <section aria-label="Why">
          <h3>Why</h3>
          <Causes causes={causes} />
        </section>
      )}
      <h3>{differences.length ? "What differs" : "Nothing differs"}</h3>
      {differences.map((difference) => (
        <Difference difference={difference} />
      ))}
      {unchanged.length > 0 && <small>Unchanged: {unchanged.join(", ")}</small>}
    </>
  );
}

function Difference({ difference }: { difference: ValueDifference }) {
  const { name, summary, diff, table, picture_before, picture_after } = difference;
  const hasPicture = picture_before || picture_after;
  return (
    <section aria-label={name}>
      <p>
        <code class="difference-name">{name}</code> {summary}
      </p>
      {hasPicture && (
        <div class="sides">
          {[picture_before, picture_after].map((bundle) => (
            <div>{bundle ? <Bundle bundle={bundle} /> : <p class="empty">None</p>}</div>
          ))}
        </div>
      )}
      {!hasPicture && diff.length > 0 && <Diff lines={diff} />}
      {table && <TableChanges table={table} />}
    </section>
  );
}
