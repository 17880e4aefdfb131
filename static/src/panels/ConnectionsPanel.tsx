import { Play, Plus, RefreshCw } from "lucide-preact";
import { useState } from "preact/hooks";
import type { ConnectionSpec as Connection, SchemaReply, SchemaTable } from "../protocol.generated";
import { useNotebook } from "../state/notebook";
import { Button } from "../ui/Button";
import { showDialog } from "../ui/dialogs";
import { useAsync } from "../ui/hooks";
import { Notice } from "../ui/Notice";
import { toastOnError } from "../ui/toasts";
import { ConnectionDialog } from "./ConnectionDialog";
import { SettingRow } from "./SettingRow";

export function ConnectionsPanel() {
  const notebook = useNotebook();
  const edit = (old?: Connection) =>
    showDialog(
      <ConnectionDialog
        old={old}
        save={(now) => notebook.saveEntry("connections", now, old?.name)}
      />,
    );

  return (
    <>
      <p class="muted">
        A SQL cell names its database with <code>-- @sql connection=NAME</code>.
      </p>
      {notebook.settings.malformed_connections.map(({ name, error }) => (
        <Notice tone="error">
          <code>{name}</code> is malformed: {error}
        </Notice>
      ))}
      <ul>
        {notebook.settings.connections.map((connection) => (
          <SettingRow
            key={connection.name}
            name={connection.name}
            detail={connection.driver}
            onEdit={() => edit(connection)}
            onRemove={() => notebook.removeEntry("connections", connection.name)}
          >
            <Schema connection={connection} />
          </SettingRow>
        ))}
      </ul>
      <div class="actions start">
        <Button icon={Plus} onClick={() => edit()}>
          Add connection
        </Button>
      </div>
    </>
  );
}

function Schema({ connection }: { connection: Connection }) {
  const notebook = useNotebook();
  const [open, setOpen] = useState(false);
  const [refreshes, setRefreshes] = useState(0);
  const path = `/connections/${encodeURIComponent(connection.name)}/schema`;
  const { value, error, loading } = useAsync(
    () => (open ? notebook.rest.get<SchemaReply>(path) : undefined),
    [open, JSON.stringify(connection), refreshes],
  );

  function query(table: SchemaTable) {
    const source = `-- @sql connection=${connection.name}\nSELECT * FROM ${sqlName(table, connection.driver)} LIMIT 100`;
    return notebook.structure.add(
      { language: "sql", source },
      { after: notebook.cells.selected.peek() },
    );
  }

  return (
    <details class="schema" onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary>Tables</summary>
      <Button
        icon={RefreshCw}
        tone="quiet"
        disabled={loading}
        onClick={() => setRefreshes(refreshes + 1)}
      >
        Refresh
      </Button>
      {loading && <progress />}
      {error && <Notice tone="error">{error}</Notice>}
      {value?.tables.length === 0 && <p class="muted">No tables.</p>}
      {value?.tables.map((table) => (
        <details>
          <summary>
            <code>{[table.schema, table.name].filter(Boolean).join(".")}</code>
          </summary>
          {table.columns.map(({ name, type, nullable }) => (
            <div class="entry-line">
              <code class="entry-name">{name}</code>
              <span class="entry-detail clipped">
                {type.toLowerCase()}
                {nullable === false && ", not null"}
              </span>
            </div>
          ))}
          <Button icon={Play} tone="quiet" onClick={() => toastOnError(query(table))}>
            Query {table.name}
          </Button>
        </details>
      ))}
    </details>
  );
}

/** Names come from the database, and must stay names in the query. */
function sqlName({ schema, name }: SchemaTable, driver: string): string {
  const mark = driver === "mysql" || driver === "bigquery" ? "`" : '"';
  const quoted = (part: string) => mark + part.replaceAll(mark, mark + mark) + mark;
  return [...(schema ? [schema] : []), name].map(quoted).join(".");
}
