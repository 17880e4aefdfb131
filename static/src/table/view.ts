import type { Display, Heading, TableFilter, TablePage } from "../protocol.generated";

export interface Sort {
  column: string;
  direction: "asc" | "desc";
}

/** Which rows of a table are shown, in what order, and how many at a time. */
export interface TableView {
  sort: Sort | null;
  search: string;
  filters: TableFilter[];
  size: number;
}

export const WHOLE_TABLE: TableView = { sort: null, search: "", filters: [], size: 10 };

/** Some rows of a view. `values` are the raw ones behind `texts`, and `width` counts no labels. */
export interface Page {
  headings: Heading[];
  texts: string[][];
  values: unknown[][];
  offset: number;
  total: number;
  width: number;
}

type Reply = Pick<TablePage, "columns" | "rows" | "formatted" | "offset" | "total">;

const INDEX = /^__index__(_\d+)?$/;

/** What to call a column. The server's name for a plain integer index is not for reading. */
export function titleOf(column: string): string {
  return INDEX.test(column) ? "index" : column;
}

export function pageOf({ columns, rows, formatted, offset, total }: Reply): Page {
  // A result from an earlier release has only raw rows.
  const { headings, rows: texts } = formatted ?? {
    headings: columns.map((name, at) => {
      const is_number = rows.some((row) => typeof row[at] === "number");
      return { name, lines: [name], is_label: false, is_number };
    }),
    rows: rows.map((row) => row.map(String)),
  };
  const labels = headings.filter(({ is_label }) => is_label).length;
  const isIndexApart = labels > 0 && headings[0]!.name !== columns[0];
  const values = isIndexApart ? rows.map((row, at) => [texts[at]?.[0], ...row]) : rows;
  const width = columns.length - (isIndexApart ? 0 : labels);
  return { headings, texts, values, offset, total, width };
}

/** The rows that a display carries with it, which need no server. */
export function firstRows({ columns, preview, formatted, rows }: Display): Page | undefined {
  if (!columns || !(Array.isArray(preview) || formatted)) return undefined;
  const raw = Array.isArray(preview) ? preview : null;
  const page = pageOf({ columns, rows: raw ?? [], formatted, offset: 0, total: rows ?? 0 });
  return raw ? page : { ...page, values: page.texts }; // A SQL cell's display has no raw rows.
}

export function slice(page: Page, offset: number, size: number): Page {
  const part = <Row>(rows: Row[]) => rows.slice(offset, offset + size);
  return { ...page, texts: part(page.texts), values: part(page.values), offset };
}
