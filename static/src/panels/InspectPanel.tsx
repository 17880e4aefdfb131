import { useEffect } from "preact/hooks";
import { CellLink } from "../cells/CellLink";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import type { InspectAt } from "../state/repls";
import { Button } from "../ui/Button";
import { Tabs } from "../ui/Tabs";
import { Frames } from "./Frames";
import { ReplInput, ReplLog } from "./Repl";

const PLACES: Record<InspectAt, string> = {
  inputs: "Inputs",
  failure: "As it ended",
  frames: "Debugger",
};

export function InspectPanel() {
  const cell = useNotebook().cells.selected.value;
  if (cell?.language.value !== "python") {
    return <p class="empty">Select a Python cell to try expressions on its inputs.</p>;
  }
  return <CellRepls key={cell.id} cell={cell} />;
}

function CellRepls({ cell }: { cell: Cell }) {
  const { error, interruption } = cell.view.value;
  // The choice outlasts an edit, since the cell is usually being fixed meanwhile.
  const at = cell.inspectAt.value;
  const places = Object.keys(PLACES) as InspectAt[];
  return (
    <>
      {(error || interruption || at !== "inputs") && (
        <Tabs
          label="What to inspect"
          names={Object.values(PLACES)}
          selected={places.indexOf(at)}
          onSelect={(index) => (cell.inspectAt.value = places[index]!)}
        />
      )}
      <Repl key={at} cell={cell} at={at} />
    </>
  );
}

function Introduction({ cell, at }: { cell: Cell; at: InspectAt }) {
  const link = <CellLink id={cell.id} />;
  const { references } = cell.view.value;
  const reads = references.length > 0 && `: ${references.join(", ")}`;
  return (
    <p class="muted">
      {at === "inputs" && (
        <>
          A copy of what {link} reads{reads}.
        </>
      )}
      {at === "failure" && <>A copy of the variables of {link}, as they were when it ended.</>}
      {at === "frames" && <>The calls that {link} was in when it ended, until the next run.</>}{" "}
      Nothing you do here changes the notebook's values.
    </p>
  );
}

function Repl({ cell, at }: { cell: Cell; at: InspectAt }) {
  const { repls, connection } = useNotebook();
  const repl = repls.of(cell.id, at);
  const [answers, stack] = [repl.answers.value, repl.stack.value];

  useEffect(() => {
    if (at === "frames") repl.open();
  }, [repl, connection.live.value]);

  return (
    <>
      <Introduction cell={cell} at={at} />
      {stack && <Frames {...stack} onSelect={(frame) => repl.open(frame)} />}
      <ReplLog entries={answers}>{repl.pending.value > 0 && <progress />}</ReplLog>
      <ReplInput
        history={repl.history}
        evaluate={(code) => repl.evaluate(code)}
        keepInView={answers.length > 0}
      />
      {answers.length > 0 && (
        <div class="actions start">
          <Button tone="quiet" onClick={() => repl.clear()}>
            {at === "frames" ? "Clear" : "Clear and start afresh"}
          </Button>
        </div>
      )}
    </>
  );
}
