import { useState } from "preact/hooks";
import type { HistoryReply, SourceVersion } from "../protocol.generated";
import { useNotebook } from "../state/notebook";
import { Comparison } from "../ui/Comparison";
import { FormDialog, showDialog } from "../ui/dialogs";
import { ago } from "../ui/format";
import { useAsync } from "../ui/hooks";
import { Notice } from "../ui/Notice";
import { Tabs } from "../ui/Tabs";

const MAX_VERSIONS = 100;
const LANGUAGES: Record<string, string> = { md: "markdown", sql: "sql", prompt: "prompt", r: "r" };

/** Sources that were overwritten or deleted, each of which can be restored. */
export function HistoryPanel() {
  const notebook = useNotebook();
  const [tab, setTab] = useState(0);
  const cell = tab === 0 ? notebook.cells.selected.value : null;
  const { value, error } = useAsync(
    () => notebook.rest.get<HistoryReply>("/history", { cell_id: cell?.id }),
    [cell, cell?.draft.base.value, notebook.cells.all.value],
  );
  const versions = (value?.versions ?? []).filter(({ cell_id }) =>
    tab === 0 ? cell_id === cell?.id : !notebook.cells.get(cell_id),
  );

  function review(version: SourceVersion) {
    const { cell_id, file, source, saved_at } = version;
    const owner = notebook.cells.get(cell_id);
    const isTests = file.endsWith(".test.py");
    const now = isTests ? owner?.view.peek().test_source : owner?.draft.text.peek();
    function restore() {
      const language = LANGUAGES[file.split(".").at(-1)!.toLowerCase()] ?? "python";
      if (!owner) return notebook.structure.add({ language, source });
      return isTests
        ? notebook.rest.put(`${owner.path}/tests`, { source })
        : owner.draft.edit(source);
    }
    showDialog(
      <FormDialog title={`cells/${file}`} variant="wide" action="Restore" submit={restore}>
        <Comparison
          left={{ title: "Now", text: now ?? "" }}
          right={{ title: `Replaced ${ago(saved_at)}`, text: source }}
        />
      </FormDialog>,
    );
  }

  const hint = tab === 0 && !cell ? "Select a cell to see its earlier versions." : "Nothing yet.";
  return (
    <>
      <Tabs
        label="History of"
        names={["Selected cell", "Deleted cells"]}
        selected={tab}
        onSelect={setTab}
      />
      {error && <Notice tone="error">{error}</Notice>}
      {value && !versions.length && <p class="empty">{hint}</p>}
      {versions.slice(0, MAX_VERSIONS).map((version) => (
        <button key={version.id} class="card" onClick={() => review(version)}>
          <small>
            {version.file} · {version.reason} · {ago(version.saved_at)}
          </small>
          <pre>{version.source.slice(0, 400)}</pre>
        </button>
      ))}
    </>
  );
}
