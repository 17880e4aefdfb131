import { useEffect, useRef } from "preact/hooks";
import { CellLink } from "../cells/CellLink";
import { PlainText } from "../outputs/PlainText";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import type { InspectAt } from "../state/repls";
import { Button } from "../ui/Button";
import { Notice } from "../ui/Notice";
import { Tabs } from "../ui/Tabs";
import { Frames } from "./Frames";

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
  const back = useRef(0); // How far the arrow keys have gone into the history.

  useEffect(() => {
    if (at === "frames") repl.open();
  }, [repl, connection.live.value]);

  function onKeyDown(event: KeyboardEvent) {
    const input = event.currentTarget as HTMLTextAreaElement;
    const step = { ArrowUp: 1, ArrowDown: -1 }[event.key];
    if (step && !input.value.includes("\n")) {
      back.current = Math.max(0, Math.min(repl.history.length, back.current + step));
      input.value = back.current ? repl.history.at(-back.current)! : "";
    } else if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
      if (input.value.trim() && repl.evaluate(input.value)) [input.value, back.current] = ["", 0];
    } else return;
    event.preventDefault();
  }

  return (
    <>
      <Introduction cell={cell} at={at} />
      {stack && <Frames {...stack} onSelect={(frame) => repl.open(frame)} />}
      <div class="repl" role="log">
        {answers.map(({ expr, stdout, result, error }) => (
          <div>
            {expr && <pre class="repl-input">{expr}</pre>}
            {stdout && <PlainText text={stdout} />}
            {result && <PlainText text={result} />}
            {error && <Notice tone="error">{error}</Notice>}
          </div>
        ))}
        {repl.pending.value > 0 && <progress />}
      </div>
      <textarea
        rows={2}
        aria-label="Expression"
        placeholder="An expression, then Enter"
        spellcheck={false}
        onKeyDown={onKeyDown}
        ref={(input) => void (answers.length && input?.scrollIntoView({ block: "nearest" }))}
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
