import { ArrowDown, ArrowUp } from "lucide-preact";
import { useState } from "preact/hooks";
import type { ColumnSummary, Heading } from "../protocol.generated";
import { classes } from "../ui/format";
import { useAsync } from "../ui/hooks";
import { titleOf, type Page, type Sort } from "./view";
import "./table.css";

interface Props {
  page: Page;
  summary?: ColumnSummary[];
  sort?: Sort | null;
  onSort?: (sort: Sort | null) => void;
  /** All of a text that the page has only the start of. `offset` is its row's place in the view. */
  loadText?: (offset: number, column: string) => Promise<string | null>;
}

const MAX_COLUMNS = 200;
const CUT_AFTER = 500;
const SURE_TO_FIT = 30;
const ARIA_SORT = { asc: "ascending", desc: "descending" } as const;

/** Clicks on a heading go from unsorted to ascending, to descending, and back. */
function nextSort(column: string, direction: Sort["direction"] | null): Sort | null {
  if (direction === "desc") return null;
  return { column, direction: direction === "asc" ? "desc" : "asc" };
}

/** One page of a table. It asks the server for nothing itself. */
export function Grid({ page, summary, sort, onSort, loadText }: Props) {
  const { texts, values, offset } = page;
  const labels = page.headings.filter(({ is_label }) => is_label).length;
  const headings = page.headings.slice(0, labels + MAX_COLUMNS);
  const leftOut = page.width - (headings.length - labels);
  const align = ({ is_number }: Heading) => classes(is_number && "numeric");
  // Where pandas leaves out an outer label that is the same as the one above.
  const repeats = (row: number, column: number) =>
    column < labels - 1 &&
    texts[row]!.slice(0, column + 1).every((text, at) => text === texts[row - 1]?.[at]);

  return (
    <div class="grid-scroller">
      <table class="grid">
        <thead>
          <tr>
            {headings.map((heading) => {
              const { name, lines } = heading;
              const direction = sort?.column === name ? sort.direction : null;
              return (
                <th
                  scope="col"
                  class={align(heading)}
                  aria-sort={direction ? ARIA_SORT[direction] : "none"}
                >
                  <button
                    aria-label={lines.join("") ? undefined : titleOf(name)}
                    disabled={!onSort}
                    onClick={() => onSort?.(nextSort(name, direction))}
                  >
                    {lines.map((line) => line || " ").join("\n")}
                    {direction === "asc" && <ArrowUp size={12} />}
                    {direction === "desc" && <ArrowDown size={12} />}
                  </button>
                </th>
              );
            })}
            {leftOut > 0 && <th>{leftOut} more columns</th>}
          </tr>
          {summary && (
            <tr class="grid-summary">
              {headings.map((heading) => {
                const own = summary.find(({ name }) => name === heading.name);
                return <td class={align(heading)}>{own && <Summary {...own} />}</td>;
              })}
            </tr>
          )}
        </thead>
        <tbody>
          {texts.map((row, at) => (
            <tr>
              {headings.map((heading, column) => (
                <Value
                  key={`${column} ${row[column]}`}
                  isLabel={heading.is_label}
                  style={classes(align(heading), repeats(at, column) && "repeated")}
                  text={row[column] ?? ""}
                  value={values[at]?.[column]}
                  load={loadText && (() => loadText(offset + at, heading.name))}
                />
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

interface ValueProps {
  isLabel: boolean;
  style: string;
  text: string;
  value: unknown;
  load?: () => Promise<string | null>;
}

function Value({ isLabel, style, text, value, load }: ValueProps) {
  const [isOpen, setOpen] = useState(false);
  const Tag = isLabel ? "th" : "td";
  const raw = value == null ? text : String(value);
  // Selecting some of the text ends in a click too.
  const toggle = () => getSelection()?.isCollapsed !== false && setOpen(!isOpen);
  return (
    <Tag
      scope={isLabel ? "row" : undefined}
      class={classes(style, value === null && "null", isOpen && "expanded")}
      title={isOpen ? undefined : raw}
    >
      {text.length > SURE_TO_FIT ? (
        <button class="value" aria-expanded={isOpen} onClick={toggle}>
          {isOpen ? (
            <WholeText start={raw} load={raw.length > CUT_AFTER ? load : undefined} />
          ) : (
            text
          )}
        </button>
      ) : (
        text
      )}
    </Tag>
  );
}

function WholeText({ start, load }: { start: string; load: ValueProps["load"] }) {
  const { value, error } = useAsync(() => load?.(), [load]);
  return <>{value ?? (error ? `${start} (${error})` : start)}</>;
}

function Summary({ dtype, nulls, distinct, range }: ColumnSummary) {
  return (
    <>
      <code>{dtype}</code>
      {range && <div>{range.join(" to ")}</div>}
      {distinct !== null && <div>{distinct.toLocaleString()} distinct</div>}
      <div>{nulls.toLocaleString()} null</div>
    </>
  );
}
