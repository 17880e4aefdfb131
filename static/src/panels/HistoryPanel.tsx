import { useState } from "preact/hooks";
import type { DeletedCellsReply, HistoryReply, SourceVersion } from "../protocol.generated";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { Comparison } from "../ui/Comparison";
import { FormDialog, showDialog } from "../ui/dialogs";
import { Switch } from "../ui/Form";
import { ago, plural } from "../ui/format";
import { useAsync } from "../ui/hooks";
import { lazy } from "../ui/lazy";
import { Notice } from "../ui/Notice";
import { Tabs } from "../ui/Tabs";

const CellResults = lazy(() => import("../history/CellResults"));
const TABS = ["Source", "Results", "Deleted cells"] as const;

/** A cell's earlier results, and sources and cells that are gone but can be restored. */
export function HistoryPanel() {
  const { cells, historyTab } = useNotebook();
  const [cell, tab] = [cells.selected.value, historyTab.value];
  return (
    <>
      <Tabs
        label="History of"
        names={TABS}
        selected={TABS.indexOf(tab)}
        onSelect={(index) => (historyTab.value = TABS[index]!)}
      />
      {tab === "Deleted cells" && <DeletedCells />}
      {tab === "Source" && cell && <Versions key={cell.id} cell={cell} />}
      {tab === "Results" && cell && <CellResults key={cell.id} cell={cell} />}
      {tab !== "Deleted cells" && !cell && <p class="empty">Select a cell to see its history.</p>}
    </>
  );
}

function Versions({ cell }: { cell: Cell }) {
  const { rest } = useNotebook();
  const [everySave, setEverySave] = useState(false);
  const { value, error } = useAsync(
    () => rest.get<HistoryReply>("/history", { cell_id: cell.id, grouped: !everySave }),
    [everySave, ...cell.drafts.map(({ base }) => base.value)],
  );

  function entry({ id, file, source, reason, saved_at, autosaves }: SourceVersion) {
    const draft = file.endsWith(".test.py") ? cell.tests : cell.draft;
    const folded = autosaves ? `, then ${plural(autosaves, "autosave")}` : "";
    return (
      <Entry
        key={id}
        file={file}
        caption={`${reason} · ${ago(saved_at)}${folded}`}
        source={source}
        now={() => draft.text.peek()}
        restore={() => draft.edit(source)}
      />
    );
  }
  return (
    <>
      <Switch label="Show every save" checked={everySave} onChange={setEverySave} />
      {error && <Notice tone="error">{error}</Notice>}
      {value?.versions.length === 0 && <p class="empty">Nothing yet.</p>}
      {value?.versions.map(entry)}
    </>
  );
}

function DeletedCells() {
  const { rest, cells, structure } = useNotebook();
  const { value, error } = useAsync(
    () => rest.get<DeletedCellsReply>("/deleted-cells"),
    [cells.all.value],
  );
  return (
    <>
      {error && <Notice tone="error">{error}</Notice>}
      {value?.cells.length === 0 && <p class="empty">Nothing yet.</p>}
      {value?.cells.map(({ cell_id, file, source, deleted_at }) => (
        <Entry
          key={cell_id}
          file={file ?? cell_id}
          caption={`deleted ${ago(deleted_at)}`}
          source={source}
          now={() => ""}
          restore={() => structure.restore(cell_id)}
        />
      ))}
    </>
  );
}

interface EntryProps {
  file: string;
  caption: string;
  source: string;
  now: () => string;
  restore: () => unknown;
}

function Entry({ file, caption, source, now, restore }: EntryProps) {
  const review = () =>
    showDialog(
      <FormDialog title={file} variant="wide" action="Restore" submit={restore}>
        <Comparison left={{ title: "Now", text: now() }} right={{ title: caption, text: source }} />
      </FormDialog>,
    );
  return (
    <button class="card" onClick={review}>
      <small>
        {file} · {caption}
      </small>
      <pre>{source.slice(0, 400)}</pre>
    </button>
  );
}
