import {
  ChartNoAxesColumn,
  ChevronLeft,
  ChevronRight,
  ChevronsLeft,
  ChevronsRight,
  Ellipsis,
  ListFilter,
} from "lucide-preact";
import { useState } from "preact/hooks";
import { Bundle } from "../outputs/Bundle";
import type { Display, TableFilter, TablePage, TableSummary } from "../protocol.generated";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { IconButton } from "../ui/Button";
import { download } from "../ui/download";
import { plural } from "../ui/format";
import { useAsync, useDebounced } from "../ui/hooks";
import { Menu } from "../ui/Menu";
import { Notice } from "../ui/Notice";
import { Filters } from "./Filters";
import { Grid, type Sort } from "./Grid";
import "./table.css";

type Page = Pick<TablePage, "columns" | "rows" | "total" | "offset"> & { pageable?: boolean };

interface Props {
  cell: Cell;
  uri: string;
  /** Holds the first rows, so that no request is made until the user pages, sorts or filters. */
  display?: Display;
}

/** A stored table, paged, sorted and filtered by the server. */
export function TableViewer({ cell, uri, display }: Props) {
  const { rest } = useNotebook();
  const [size, setSize] = useState(10);
  const [sort, setSort] = useState<Sort | null>(null);
  const [typed, setTyped] = useState("");
  const [filters, setFilters] = useState<TableFilter[]>([]);
  const [shows, setShows] = useState({ filters: false, summary: false, original: false });
  const toggle = (part: keyof typeof shows) => setShows({ ...shows, [part]: !shows[part] });

  const search = useDebounced(typed, 200);
  const view = {
    artifact_uri: uri,
    sort_by: sort?.column,
    sort_dir: sort?.direction,
    search,
    filters: filters.length ? JSON.stringify(filters) : null,
  };
  // Changing the sort, the filters or the page size goes back to the first page.
  const viewKey = JSON.stringify([view, size]);
  const [position, setPosition] = useState({ viewKey, offset: 0 });
  const offset = position.viewKey === viewKey ? position.offset : 0;

  const plain = !sort && !search && !filters.length;
  const preview = display && previewPage(display, plain ? offset : 0, size);
  const complete = preview && preview.rows.length === Math.min(size, preview.total - offset);
  const local = plain && complete ? preview : undefined;
  const loaded = useAsync<Page>(
    async () => local ?? rest.get(`${cell.path}/data`, { ...view, offset, limit: size }),
    [viewKey, offset],
  );
  const summary = useAsync(
    () =>
      shows.summary
        ? rest.get<TableSummary>(`${cell.path}/data/summary`, { artifact_uri: uri })
        : undefined,
    [uri, shows.summary],
  );

  const page = local ?? loaded.value ?? preview;
  const error = loaded.error ?? summary.error;
  if (shows.original && display) {
    return (
      <div>
        <Bundle bundle={display} />
        <p class="output-note">
          <button class="link" onClick={() => toggle("original")}>
            Back to the table viewer
          </button>
        </p>
      </div>
    );
  }
  if (!page) return error ? <Notice tone="error">{error}</Notice> : <p class="muted">Loading…</p>;
  if (page.pageable === false) return <p class="muted">This value is not a table.</p>;

  const exportAs = (fmt: string) =>
    download(rest.url(`${cell.path}/data/export`, { ...view, fmt }));
  const menu = () => [
    [10, 25, 100].map((rows) => ({ label: `${rows} rows a page`, run: () => setSize(rows) })),
    [
      { label: "Download CSV", run: () => exportAs("csv") },
      { label: "Download Parquet", run: () => exportAs("parquet") },
    ],
    display ? [{ label: "Show the library's own view", run: () => toggle("original") }] : [],
  ];
  return (
    <div class="table-viewer" aria-busy={!local && loaded.loading}>
      {shows.filters && (
        <div class="table-filters">
          <input
            type="search"
            aria-label="Search rows"
            placeholder="Search rows"
            value={typed}
            onInput={(event) => setTyped(event.currentTarget.value)}
          />
          <Filters columns={page.columns} filters={filters} onChange={setFilters} />
        </div>
      )}
      {error && <Notice tone="error">{error}</Notice>}
      <Grid {...page} sort={sort} onSort={setSort} summary={summary.value?.columns} />
      <div class="table-bar">
        <span>
          {plural(page.total, search || filters.length ? "matching row" : "row")},{" "}
          {plural(page.columns.length, "column")}
        </span>
        <Pager {...page} size={size} onGo={(to) => setPosition({ viewKey, offset: to })} />
        <IconButton
          icon={ListFilter}
          label="Search and filter"
          aria-pressed={shows.filters}
          onClick={() => toggle("filters")}
        />
        <IconButton
          icon={ChartNoAxesColumn}
          label="Column summaries"
          aria-pressed={shows.summary}
          onClick={() => toggle("summary")}
        />
        <Menu icon={Ellipsis} label="Table options" groups={menu} />
      </div>
    </div>
  );
}

function previewPage(
  { columns, preview, rows }: Display,
  offset: number,
  size: number,
): Page | undefined {
  if (!columns || !Array.isArray(preview)) return undefined;
  return { columns, rows: preview.slice(offset, offset + size), total: rows ?? 0, offset };
}

function Pager({ offset, total, size, onGo }: Page & { size: number; onGo: (to: number) => void }) {
  if (total <= size) return null;
  const last = Math.floor((total - 1) / size) * size;
  const step = (icon: typeof ChevronLeft, label: string, to: number) => (
    <IconButton icon={icon} label={label} disabled={to === offset} onClick={() => onGo(to)} />
  );
  return (
    <>
      {step(ChevronsLeft, "First page", 0)}
      {step(ChevronLeft, "Previous page", Math.max(0, offset - size))}
      <output>
        {(offset + 1).toLocaleString()}–{Math.min(offset + size, total).toLocaleString()}
      </output>
      {step(ChevronRight, "Next page", Math.min(last, offset + size))}
      {step(ChevronsRight, "Last page", last)}
    </>
  );
}
