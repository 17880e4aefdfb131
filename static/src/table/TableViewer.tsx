import { useSignal, type Signal } from "@preact/signals";
import {
  ChartNoAxesColumn,
  ChevronLeft,
  ChevronRight,
  ChevronsLeft,
  ChevronsRight,
  Ellipsis,
  ListFilter,
  Search,
} from "lucide-preact";
import { useState } from "preact/hooks";
import { Bundle } from "../outputs/Bundle";
import type { Display, TablePage, TableSummary, TableText } from "../protocol.generated";
import type { Cell } from "../state/cell";
import { NotebookContext, useNotebook } from "../state/notebook";
import { IconButton } from "../ui/Button";
import { Dialog, showDialog } from "../ui/dialogs";
import { download } from "../ui/download";
import { plural } from "../ui/format";
import { useAsync, useDebounced } from "../ui/hooks";
import { Menu } from "../ui/Menu";
import { Notice } from "../ui/Notice";
import { Filters } from "./Filters";
import { Grid } from "./Grid";
import { firstRows, pageOf, slice, WHOLE_TABLE, type Page, type TableView } from "./view";

interface Props {
  cell: Cell;
  uri: string;
  /** Holds the first rows, so that no request is made until the user pages, sorts or filters. */
  display?: Display;
  /** Where to keep the sort and the filters, if they are to outlast this component. */
  view?: Signal<TableView>;
}

/** A button that opens a stored table in a dialog. */
export function BrowseButton({ title, ...table }: Props & { title: string }) {
  const notebook = useNotebook();
  const browse = () =>
    showDialog(
      <NotebookContext.Provider value={notebook}>
        <Dialog title={title} variant="wide">
          <TableViewer {...table} />
        </Dialog>
      </NotebookContext.Provider>,
    );
  return <IconButton icon={Search} size={13} label={`Browse ${title}`} onClick={browse} />;
}

/** A stored table, paged, sorted and filtered by the server. */
export function TableViewer({ cell, uri, display, view: kept }: Props) {
  const { rest } = useNotebook();
  const own = useSignal(WHOLE_TABLE);
  const view = kept ?? own;
  const change = (part: Partial<TableView>) => (view.value = { ...view.peek(), ...part });
  const preview = display && firstRows(display);
  // A rerun may have dropped a column that the view names.
  const has = (column: string) =>
    !preview || display.columns!.includes(column) || preview.headings[0]?.name === column;
  const { size, search: typed } = view.value;
  const sort = view.value.sort && has(view.value.sort.column) ? view.value.sort : null;
  const filters = view.value.filters.filter(({ col }) => has(col));
  const search = useDebounced(typed, 200);
  const isFiltered = search !== "" || filters.length > 0;
  const [shows, setShows] = useState({ filters: isFiltered, summary: false, original: false });
  const toggle = (part: keyof typeof shows) => setShows({ ...shows, [part]: !shows[part] });

  const selection = {
    artifact_uri: uri,
    formatted: true,
    search,
    filters: filters.length ? JSON.stringify(filters) : null,
  };
  const query = { ...selection, sort_by: sort?.column, sort_dir: sort?.direction };
  // Changing the table, the sort, the filters or the page size goes back to the first page.
  const viewKey = JSON.stringify([query, size]);
  const [position, setPosition] = useState({ viewKey, offset: 0 });
  const offset = position.viewKey === viewKey ? position.offset : 0;

  const carried = preview && !sort && !isFiltered && slice(preview, offset, size);
  const isWhole = carried && carried.texts.length === Math.min(size, carried.total - offset);
  const local = isWhole ? carried : undefined;
  const loaded = useAsync(async () => {
    if (local) return { uri, page: local };
    const reply = await rest.get<TablePage>(`${cell.path}/data`, { ...query, offset, limit: size });
    return { uri, page: reply.pageable ? pageOf(reply) : null };
  }, [viewKey, offset]);
  const summary = useAsync(
    () =>
      shows.summary ? rest.get<TableSummary>(`${cell.path}/data/summary`, selection) : undefined,
    [JSON.stringify(selection), shows.summary],
  );

  // The last page stays while the next one loads, unless it is of an earlier run's table.
  const last = loaded.value?.uri === uri ? loaded.value.page : preview && slice(preview, 0, size);
  const page = local ?? last;
  const failure = local ? undefined : loaded.error;
  const error = failure ?? summary.error;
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
  if (page === null) return <p class="muted">This value is not a table.</p>;
  if (!page) return error ? <Notice tone="error">{error}</Notice> : <p class="muted">Loading…</p>;

  // Rows and counts beside an error would be taken for the answer.
  const isAnswered = !failure || (!isFiltered && !sort);
  const loadText = async (offset: number, column: string) =>
    (await rest.get<TableText>(`${cell.path}/data/text`, { ...query, offset, column })).text;
  const exportAs = (fmt: string) =>
    download(rest.url(`${cell.path}/data/export`, { ...query, fmt }));
  const menu = () => [
    [10, 25, 100].map((size) => ({ label: `${size} rows a page`, run: () => change({ size }) })),
    failure
      ? []
      : [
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
            onInput={(event) => change({ search: event.currentTarget.value })}
          />
          <Filters
            columns={page.headings}
            filters={filters}
            onChange={(filters) => change({ filters })}
          />
        </div>
      )}
      {error && <Notice tone="error">{error}</Notice>}
      <Grid
        page={isAnswered ? page : slice(page, 0, 0)}
        sort={sort}
        onSort={(sort) => change({ sort })}
        summary={error ? undefined : summary.value?.columns}
        loadText={loadText}
      />
      <div class="table-bar">
        <span>
          {isAnswered && `${plural(page.total, isFiltered ? "matching row" : "row")}, `}
          {plural(page.width, "column")}
        </span>
        {isAnswered && (
          <Pager {...page} size={size} onGo={(to) => setPosition({ viewKey, offset: to })} />
        )}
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
