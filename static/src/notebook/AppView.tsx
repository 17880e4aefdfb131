import { Controls } from "../cells/Controls";
import { CellOutputs } from "../outputs/CellOutputs";
import { InputPrompt } from "../outputs/InputPrompt";
import { CellProse } from "../outputs/Markdown";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { Button } from "../ui/Button";
import { Notice } from "../ui/Notice";
import { ThemeButton } from "../ui/ThemeButton";
import { ConnectionBanner } from "./Banners";

/** The notebook for its readers: prose, controls and outputs, without code. */
export function AppView() {
  const notebook = useNotebook();
  const cells = notebook.cells.active.value;
  return (
    <main class="column app-view">
      <header>
        <h1>{notebook.settings.name}</h1>
        <ThemeButton />
      </header>
      <div class="banners">
        <ConnectionBanner />
      </div>
      {cells.map((cell) => (
        <AppCell key={cell.id} cell={cell} />
      ))}
      <UpdateOffer cells={cells} />
    </main>
  );
}

function AppCell({ cell }: { cell: Cell }) {
  const view = cell.view.value;
  if (view.annotations.app_hidden) {
    const request = cell.inputRequest.value;
    return request && <InputPrompt cell={cell} {...request} />;
  }
  if (view.language === "markdown") {
    return (
      <div data-cell-id={cell.id}>
        <CellProse cell={cell} />
      </div>
    );
  }
  return (
    <div class="app-cell" data-cell-id={cell.id} data-status={cell.status}>
      {view.language === "widget" ? <Controls cell={cell} /> : <CellOutputs cell={cell} />}
    </div>
  );
}

/** It stays in sight at the foot of the window, so that nothing moves under a control in use. */
function UpdateOffer({ cells }: { cells: Cell[] }) {
  const { runs, connection } = useNotebook();
  const due = cells.filter((cell) => {
    const { annotations, language } = cell.view.value;
    const isCode = language !== "markdown" && language !== "widget";
    return isCode && !annotations.app_hidden && cell.isDue.value;
  });
  if (!connection.live.value || (runs.idle.value && !due.length)) return null;
  const hasFailed = due.every((cell) => cell.status.value === "error");
  const offer = (
    <Button tone="primary" onClick={() => runs.updateApp()}>
      {hasFailed ? "Try again" : "Update"}
    </Button>
  );
  return (
    <div class="app-offer">
      {runs.idle.value ? (
        <Notice tone="warn" actions={offer}>
          {hasFailed ? "Some results could not be computed." : "Some results are out of date."}
        </Notice>
      ) : (
        <Notice tone="info">Updating…</Notice>
      )}
    </div>
  );
}
