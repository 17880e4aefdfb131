import { ArrowDown, ArrowUp } from "lucide-preact";
import type { ColumnSummary } from "../protocol.generated";
import { classes } from "../ui/format";
import { fullText, columnFormatter } from "./values";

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
const ARIA_SORT = { asc: "ascending", desc: "descending" } as const;

/** Clicks on a heading go from unsorted to ascending, to descending, and back. */
function nextSort(column: string, direction: Sort["direction"] | null): Sort | null {
  if (direction === "desc") return null;
  return { column, direction: direction === "asc" ? "desc" : "asc" };
}

export function Grid({ columns, rows, summary, sort, onSort }: Props) {
  const shown = columns.slice(0, MAX_COLUMNS).map((name, index) => ({
    name,
    align: rows.some((row) => typeof row[index] === "number") ? "numeric" : undefined,
    format: columnFormatter(rows.map((row) => row[index])),
    direction: sort?.column === name ? sort.direction : null,
  }));
  return (
    <div class="grid-scroller">
      <table class="grid">
        <thead>
          <tr>
            {shown.map(({ name, align, direction }) => (
              <th scope="col" class={align} aria-sort={direction ? ARIA_SORT[direction] : "none"}>
                <button onClick={() => onSort(nextSort(name, direction))}>
                  {name}
                  {direction === "asc" && <ArrowUp size={12} />}
                  {direction === "desc" && <ArrowDown size={12} />}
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
              {shown.map(({ align, format }, index) => (
                <td
                  class={classes(align, row[index] == null && "null")}
                  title={fullText(row[index])}
                >
                  {format(row[index])}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

function Summary({ dtype, nulls, distinct, min, max }: ColumnSummary) {
  return (
    <>
      <code>{dtype}</code>
      {min != null && <div>{[min, max].map(columnFormatter([min, max])).join(" to ")}</div>}
      {distinct !== null && <div>{distinct.toLocaleString()} distinct</div>}
      <div>{nulls.toLocaleString()} null</div>
    </>
  );
}
