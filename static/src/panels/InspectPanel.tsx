import { useEffect, useRef, useState } from "preact/hooks";
import { CellLink } from "../cells/CellLink";
import { PlainText } from "../outputs/PlainText";
import type { InspectResultPayload } from "../protocol.generated";
import type { Cell, InspectAt } from "../state/cell";
import { useNotebook } from "../state/notebook";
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
  const { socket, connection } = useNotebook();
  const cell_id = cell.id;
  const [answers, setAnswers] = useState<InspectResultPayload[]>([]);
  const [pending, setPending] = useState(false);
  const [stack, setStack] = useState<InspectResultPayload | null>(null);
  const frame = stack?.frame;
  // Opening takes a kernel, so it waits for the first expression.
  const repl = useRef({ open: false, history: [] as string[], back: 0 }).current;

  useEffect(() => {
    const stop = socket.listen({
      inspect_result(answer) {
        if (answer.cell_id !== cell_id || answer.at !== at) return;
        if (answer.action === "open") setStack(answer.frames ? answer : null);
        if (answer.ok && answer.action !== "eval") return;
        if (answer.action === "open") repl.open = false;
        setAnswers((before) => [...before, answer]);
        setPending(false);
      },
      error: () => setPending(false),
    });
    if (at === "frames") socket.send("inspect_open", { cell_id, at });
    return () => {
      stop();
      // Closing the debugger would end its frames for good.
      if (repl.open && at !== "frames") socket.send("inspect_close", { cell_id, at });
      repl.open = false;
      setPending(false);
    };
  }, [cell, connection.live.value]);

  function evaluate(expr: string): boolean {
    // Tabs share a REPL, and another may have closed it.
    repl.open = socket.send("inspect_open", { cell_id, at, frame });
    if (!socket.send("inspect_eval", { cell_id, at, frame, expr })) return false;
    repl.history.push(expr);
    repl.back = 0;
    setPending(true);
    return true;
  }

  function onKeyDown(event: KeyboardEvent) {
    const input = event.currentTarget as HTMLTextAreaElement;
    const step = { ArrowUp: 1, ArrowDown: -1 }[event.key];
    if (step && !input.value.includes("\n")) {
      repl.back = Math.max(0, Math.min(repl.history.length, repl.back + step));
      input.value = repl.back ? repl.history.at(-repl.back)! : "";
    } else if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
      if (input.value.trim() && evaluate(input.value)) input.value = "";
    } else return;
    event.preventDefault();
  }

  return (
    <>
      <Introduction cell={cell} at={at} />
      {stack && (
        <Frames
          {...stack}
          onSelect={(frame) => socket.send("inspect_open", { cell_id, at, frame })}
        />
      )}
      <div class="repl" role="log">
        {answers.map(({ expr, stdout, result, error }) => (
          <div>
            {expr && <pre class="repl-input">{expr}</pre>}
            {stdout && <PlainText text={stdout} />}
            {result && <PlainText text={result} />}
            {error && <Notice tone="error">{error}</Notice>}
          </div>
        ))}
        {pending && <progress />}
      </div>
      <textarea
        rows={2}
        aria-label="Expression"
        placeholder="An expression, then Enter"
        spellcheck={false}
        onKeyDown={onKeyDown}
        ref={(input) => void (answers.length && input?.scrollIntoView({ block: "nearest" }))}
      />
    </>
  );
}
