import { useLayoutEffect, useRef } from "preact/hooks";
import { CellLink } from "../cells/CellLink";
import { useNotebook } from "../state/notebook";
import { Button } from "../ui/Button";
import { duration, plural } from "../ui/format";

/** A prompt that comes later than this does not take the focus: the user may be typing again. */
const TAKE_FOCUS_WITHIN_MS = 1000;

/** Names the cells that must run before the one asked for. */
export function CascadePrompt() {
  const { runs } = useNotebook();
  const prompt = runs.cascade.value;
  const element = useRef<HTMLDivElement>(null);

  useLayoutEffect(() => {
    if (!prompt || Date.now() - prompt.requestedAt > TAKE_FOCUS_WITHIN_MS) return;
    const before = document.activeElement as HTMLElement;
    element.current!.querySelector<HTMLElement>(".primary")!.focus();
    return () => {
      const kept = document.activeElement?.matches("body, .cascade *");
      if (kept) before.focus({ preventScroll: true });
    };
  }, [prompt]);

  if (!prompt) return null;
  const { cell_id, cells_to_run, estimated_duration_ms: estimate } = prompt;
  const first = cells_to_run.filter((id) => id !== cell_id);
  return (
    <div
      ref={element}
      class="cascade"
      role="alertdialog"
      aria-label="Cells to run first"
      onKeyDown={({ key, ctrlKey, metaKey }) => {
        if (key === "Escape") runs.answerCascade("cancel");
        if (key === "Enter" && (ctrlKey || metaKey)) runs.answerCascade("all");
      }}
    >
      <p>
        <CellLink id={cell_id} /> needs {plural(first.length, "other cell")} to run first
        {estimate >= 1000 && `, in about ${duration(estimate)}`}:
      </p>
      <ol>
        {first.map((id) => (
          <li key={id} class="chip">
            <CellLink id={id} />
          </li>
        ))}
      </ol>
      <div class="actions">
        <Button tone="quiet" onClick={() => runs.answerCascade("cancel")}>
          Cancel
        </Button>
        <Button title="Use the values stored now" onClick={() => runs.answerCascade("target")}>
          Run it alone
        </Button>
        <Button tone="primary" onClick={() => runs.answerCascade("all")}>
          Run {plural(cells_to_run.length, "cell")}
        </Button>
      </div>
    </div>
  );
}
