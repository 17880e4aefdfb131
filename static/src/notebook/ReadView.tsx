import { useState } from "preact/hooks";
import { CellStatus } from "../cells/CellStatus";
import { CellOutputs } from "../outputs/CellOutputs";
import { CellProse } from "../outputs/Markdown";
import { HOME } from "../router";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { lazy } from "../ui/lazy";
import { ConnectionBanner } from "./Banners";

const CellResults = lazy(() => import("../history/CellResults"));

/** The notebook for someone who may not change or run it: its code, prose and stored results. */
export function ReadView() {
  const notebook = useNotebook();
  return (
    <main class="column app-view">
      <header>
        <h1>{notebook.settings.name}</h1>
        <span class="muted">
          Read only · <a href={HOME}>All notebooks</a>
        </span>
      </header>
      <div class="banners">
        <ConnectionBanner />
      </div>
      {notebook.cells.active.value.map((cell) => (
        <ReadCell key={cell.id} cell={cell} />
      ))}
    </main>
  );
}

function ReadCell({ cell }: { cell: Cell }) {
  if (cell.language.value === "markdown")
    return (
      <div data-cell-id={cell.id}>
        <CellProse cell={cell} />
      </div>
    );
  return (
    <section class="cell seen" data-cell-id={cell.id} data-status={cell.status}>
      <div class="cell-header">
        <span class="cell-name clipped">
          {cell.view.value.annotations.name ?? cell.names.value.join(", ")}
        </span>
        <CellStatus cell={cell} />
      </div>
      <div class="cell-card">
        <div class="cell-source">
          <pre class="source-text">{cell.draft.text}</pre>
        </div>
        <CellOutputs cell={cell} />
      </div>
      {cell.view.value.duration_ms !== null && <EarlierResults cell={cell} />}
    </section>
  );
}

function EarlierResults({ cell }: { cell: Cell }) {
  const [open, setOpen] = useState(false);
  return (
    <details onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary class="muted">
        <small>Earlier results</small>
      </summary>
      {open && <CellResults cell={cell} />}
    </details>
  );
}
