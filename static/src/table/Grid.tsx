import { ArrowDown, ArrowUp } from "lucide-preact";
import type { ColumnSummary } from "../protocol.generated";
import { asText, classes } from "../ui/format";

export interface Sort {
  column: string;
  direction: "asc" | "desc";
}

interface Props {
  columns: string[];
  rows: unknown[][];
  summary?: ColumnSummary[];
  sort: Sort | null;
  onSort: (sort: Sort | null) => void;
}

const MAX_COLUMNS = 200;
const MAX_CHARACTERS = 500;

export function Grid({ columns, rows, summary, sort, onSort }: Props) {
  const shown = columns.slice(0, MAX_COLUMNS).map((name, index) => ({
    name,
    align: rows.some((row) => typeof row[index] === "number") ? "numeric" : undefined,
    direction: sort?.column === name ? sort.direction : null,
  }));
  return (
    <div class="grid-scroller">
      <table class="grid">
        <thead>
          <tr>
            {shown.map(({ name, align, direction }) => (
              <th
                scope="col"
                class={align}
                aria-sort={direction ? (direction === "asc" ? "ascending" : "descending") : "none"}
              >
                <button
                  onClick={() =>
                    onSort(
                      direction === "desc"
                        ? null
                        : { column: name, direction: direction ? "desc" : "asc" },
                    )
                  }
                >
                  {name}
                  {direction &&
                    (direction === "asc" ? <ArrowUp size={12} /> : <ArrowDown size={12} />)}
                </button>
              </th>
            ))}
            {columns.length > MAX_COLUMNS && <th>{columns.length - MAX_COLUMNS} more columns</th>}
          </tr>
          {summary && (
            <tr class="grid-summary">
              {shown.map(({ align }, index) => (
                <td class={align}>{summary[index] && <Summary {...summary[index]} />}</td>
              ))}
            </tr>
          )}
        </thead>
        <tbody>
          {rows.map((row) => (
            <tr>
              {shown.map(({ align }, index) => (
                <td
                  class={classes(align, row[index] == null && "null")}
                  title={asText(row[index] ?? null).slice(0, MAX_CHARACTERS)}
                >
                  {brief(row[index])}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

/** The cell's title has the exact value. */
function brief(value: unknown): string {
  if (typeof value !== "number" || Number.isInteger(value)) {
    return asText(value ?? null).slice(0, MAX_CHARACTERS);
  }
  return String(Number(Math.abs(value) < 1 ? value.toPrecision(6) : value.toFixed(6)));
}

function Summary({ dtype, nulls, distinct, min, max }: ColumnSummary) {
  return (
    <>
      <code>{dtype}</code>
      {min != null && (
        <div>
          {brief(min)} to {brief(max)}
        </div>
      )}
      {distinct !== null && <div>{distinct.toLocaleString()} distinct</div>}
      <div>{nulls.toLocaleString()} null</div>
    </>
  );
}
