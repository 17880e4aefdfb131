import { Bug, Download, SquareTerminal } from "lucide-preact";
import type { Interruption } from "../protocol.generated";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import type { InspectAt } from "../state/repls";
import { Button } from "../ui/Button";
import { Notice } from "../ui/Notice";
import { Traceback } from "./Traceback";
import { withoutSource } from "./withoutSource";

/** A cell's error, and what can be done about it. */
export function Failure({ cell }: { cell: Cell }) {
  const { error, traceback, suggest_install: missing } = cell.view.value;
  const notebook = useNotebook();
  const install = () => {
    notebook.socket.send("dependency_add", { package: missing!, cell_id: cell.id });
    notebook.panel.value = "environment";
  };
  if (notebook.isApp) return <Notice tone="error">{withoutSource(error!)}</Notice>;
  return (
    <div class="failure">
      <Traceback text={traceback ?? error!} />
      {!notebook.readOnly && missing && (
        <Button icon={Download} disabled={notebook.environmentBusy.value} onClick={install}>
          Install {missing}
        </Button>
      )}
      {!notebook.readOnly && !missing && traceback && (
        <div class="actions">
          <InspectButtons cell={cell} />
        </div>
      )}
    </div>
  );
}

/** Why a cell was stopped, with the offer to keep what it had done. */
export function Stopped({ cell, reason, can_keep, unstored }: Interruption & { cell: Cell }) {
  const { runs, readOnly } = useNotebook();
  const actions = can_keep && !readOnly && (
    <>
      <InspectButtons cell={cell} />
      <Button
        tone="primary"
        title="Make this the cell's result, so that the cells below can use it"
        onClick={() => runs.keep(cell)}
      >
        Keep
      </Button>
    </>
  );
  return (
    <Notice tone="warn" actions={actions}>
      {reason} {actions && "What it had done is saved"}
      {actions && unstored.length > 0 && (
        <>
          , except <code>{unstored.join(", ")}</code>, which cannot be stored. Debug or a restart
          loses that
        </>
      )}
      {actions && "."}
    </Notice>
  );
}

function InspectButtons({ cell }: { cell: Cell }) {
  const notebook = useNotebook();
  if (cell.language.value !== "python") return null;
  const open = (at: InspectAt) => {
    cell.inspectAt.value = at;
    notebook.cells.selected.value = cell;
    notebook.panel.value = "inspect";
  };
  return (
    <>
      <Button icon={SquareTerminal} onClick={() => open("failure")}>
        Inspect variables
      </Button>
      <Button icon={Bug} onClick={() => open("frames")}>
        Debug
      </Button>
    </>
  );
}
