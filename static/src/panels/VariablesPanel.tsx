import { Search } from "lucide-preact";
import { useState } from "preact/hooks";
import { CellLink } from "../cells/CellLink";
import { displayStatus } from "../cells/CellStatus";
import type { Display } from "../protocol.generated";
import type { Cell } from "../state/cell";
import { NotebookContext, useNotebook } from "../state/notebook";
import { TableViewer } from "../table/TableViewer";
import { IconButton } from "../ui/Button";
import { Dialog, showDialog } from "../ui/dialogs";
import { asText, plural } from "../ui/format";

const MAX_ROWS = 300;

/** Each name, where it is set, and who reads it. A name set twice has two rows. */
export function VariablesPanel() {
  const notebook = useNotebook();
  const [query, setQuery] = useState("");
  const all = notebook.cells.active.value.flatMap((cell) =>
    cell.names.value.map((name) => ({ cell, name })),
  );
  const found = all.filter(({ name }) => name.toLowerCase().includes(query.toLowerCase()));
  if (!all.length) return <p class="empty">The names that cells define appear here.</p>;
  return (
    <>
      <input
        type="search"
        aria-label="Filter variables"
        placeholder="Filter"
        onInput={(event) => setQuery(event.currentTarget.value)}
      />
      <ul>
        {found.slice(0, MAX_ROWS).map(({ cell, name }) => (
          <Row key={`${cell.id} ${name}`} cell={cell} name={name} />
        ))}
      </ul>
      {found.length > MAX_ROWS && <p class="muted">And {found.length - MAX_ROWS} more.</p>}
    </>
  );
}

function describe({ rows, columns, preview, type }: Display): string {
  if (rows !== null) return `${plural(rows, "row")} × ${columns?.length}`;
  return preview === null ? (type ?? "") : asText(preview).slice(0, 200);
}

function Row({ cell, name }: { cell: Cell; name: string }) {
  const notebook = useNotebook();
  const view = cell.view.value;
  const value = cell.variables.value[name];
  const uri = view.artifact_uris[name];
  const readers = notebook.edges.value.filter(
    ({ from_cell_id, variable }) => from_cell_id === cell.id && variable === name,
  );
  const browse = () =>
    showDialog(
      <NotebookContext.Provider value={notebook}>
        <Dialog title={name} variant="wide">
          <TableViewer cell={cell} uri={uri!} />
        </Dialog>
      </NotebookContext.Provider>,
    );
  return (
    <li class="entry" data-status={displayStatus(view)}>
      <div class="entry-line">
        <i class="dot" role="img" aria-label={displayStatus(view)} />
        <code class="entry-name">
          <CellLink id={cell.id}>{name}</CellLink>
        </code>
        <span class="entry-detail clipped">{value && describe(value)}</span>
        {uri && <IconButton icon={Search} size={13} label={`Browse ${name}`} onClick={browse} />}
      </div>
      {readers.length > 0 && (
        <small class="readers">
          Read by
          {readers.map(({ to_cell_id }) => (
            <CellLink id={to_cell_id} />
          ))}
        </small>
      )}
    </li>
  );
}
