import { useLayoutEffect, useRef } from "preact/hooks";
import { CellLink } from "../cells/CellLink";
import { useNotebook } from "../state/notebook";
import { hasActedSince } from "../ui/activity";
import { Button } from "../ui/Button";
import { duration, plural } from "../ui/format";

/** Names the cells that must run before the one asked for, and the side effects they repeat. */
export function CascadePrompt() {
  const { runs } = useNotebook();
  const prompt = runs.cascade.value;
  const element = useRef<HTMLDivElement>(null);

  useLayoutEffect(() => {
    // A user who has gone on typing keeps the keyboard.
    if (!prompt || hasActedSince(prompt.requestedAt)) return;
    const before = document.activeElement as HTMLElement;
    // With no button focused, a repeated Enter cannot agree to a side effect.
    const dialog = element.current!;
    (prompt.side_effects ? dialog : dialog.querySelector<HTMLElement>(".primary")!).focus();
    return () => {
      const kept = document.activeElement?.matches("body, .cascade, .cascade *");
      if (kept) before.focus({ preventScroll: true });
    };
  }, [prompt]);

  if (!prompt) return null;
  const {
    cell_id,
    cells_to_run,
    side_effects,
    force_would_fail,
    estimated_duration_ms: estimate,
  } = prompt;
  const first = cells_to_run.filter((id) => id !== cell_id);
  return (
    <div
      ref={element}
      class="cascade"
      role="alertdialog"
      tabIndex={-1}
      aria-label="Cells to run first"
      onKeyDown={({ key, ctrlKey, metaKey }) => {
        if (key === "Escape") runs.answerCascade("cancel");
        if (key === "Enter" && (ctrlKey || metaKey)) runs.acceptByShortcut();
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
      {side_effects && (
        <div class="notice warn side-effects">
          <strong>This repeats {plural(side_effects.length, "side effect")}</strong>
          {side_effects.map(({ cell_id: id, reason }) => (
            <p key={id}>
              <CellLink id={id} /> has already run, and {reason}.
            </p>
          ))}
        </div>
      )}
      <div class="actions">
        <Button tone="quiet" onClick={() => runs.answerCascade("cancel")}>
          Cancel
        </Button>
        {!force_would_fail && (
          <Button title="Use the values stored now" onClick={() => runs.answerCascade("target")}>
            Run it alone
          </Button>
        )}
        <Button
          tone={side_effects ? "danger" : "primary"}
          onClick={() => runs.answerCascade("all")}
        >
          {side_effects ? "Repeat and run" : "Run"} {plural(cells_to_run.length, "cell")}
        </Button>
      </div>
    </div>
  );
}
