import { useEffect, useRef, useState } from "preact/hooks";
import { CellLink } from "../cells/CellLink";
import { PlainText } from "../outputs/PlainText";
import type { InspectResultPayload } from "../protocol.generated";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { Notice } from "../ui/Notice";

export function InspectPanel() {
  const cell = useNotebook().cells.selected.value;
  if (cell?.language.value !== "python") {
    return <p class="empty">Select a Python cell to try expressions on its inputs.</p>;
  }
  return <Repl key={cell.id} cell={cell} />;
}

function Repl({ cell }: { cell: Cell }) {
  const { socket, connection } = useNotebook();
  const cell_id = cell.id;
  const [answers, setAnswers] = useState<InspectResultPayload[]>([]);
  const [pending, setPending] = useState(false);
  // Opening takes a kernel, so it waits for the first expression.
  const repl = useRef({ open: false, history: [] as string[], back: 0 }).current;

  useEffect(() => {
    const stop = socket.listen({
      inspect_result(answer) {
        if (answer.cell_id !== cell_id || (answer.ok && answer.action !== "eval")) return;
        if (answer.action === "open") repl.open = false;
        setAnswers((before) => [...before, answer]);
        setPending(false);
      },
      error: () => setPending(false),
    });
    return () => {
      stop();
      if (repl.open) socket.send("inspect_close", { cell_id });
      repl.open = false;
      setPending(false);
    };
  }, [cell, connection.live.value]);

  function evaluate(expr: string): boolean {
    // Tabs share a REPL, and another may have closed it.
    repl.open = socket.send("inspect_open", { cell_id });
    if (!socket.send("inspect_eval", { cell_id, expr })) return false;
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

  const { references } = cell.view.value;
  return (
    <>
      <p class="muted">
        A copy of what <CellLink id={cell_id} /> reads
        {references.length > 0 && `: ${references.join(", ")}`}. Nothing you do here changes the
        notebook's values.
      </p>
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
