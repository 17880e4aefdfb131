import type { Cell } from "../state/cell";
import { useSettled } from "../ui/hooks";
import { Notice } from "../ui/Notice";
import { CellLink } from "./CellLink";

const MAX_CAUSES = 3;
/** Half-typed code is seldom valid, and a notice that comes and goes makes the page jump. */
const TYPING_REST_MS = 1200;

/** What is wrong with a cell's text, and why its result no longer holds. */
export function CellNotices({ cell }: { cell: Cell }) {
  const { annotation_diagnostics, causality, status, source_hash } = cell.view.value;
  const atRest = useSettled(source_hash, TYPING_REST_MS) === source_hash;
  const diagnostics = annotation_diagnostics.filter(
    ({ code }) => code !== "syntax_error" || (atRest && status !== "error"),
  );
  const causes = (causality?.details ?? []).filter(
    ({ type, cell_id }) => type !== "source_changed" || (cell_id && cell_id !== cell.id),
  );
  return (
    <>
      {diagnostics.map(({ severity, message, line }) => (
        <Notice tone={severity}>
          {line !== null && (
            <>
              <button class="link" onClick={() => cell.notebook.focus(cell, { line })}>
                Line {line}
              </button>
              {": "}
            </>
          )}
          {message}
        </Notice>
      ))}
      {causes.length > 0 && status !== "running" && (
        <div class="causes">
          <Notice tone="warn">
            {causes.slice(0, MAX_CAUSES).map(({ message, cell_id }) => (
              <div>
                {message}{" "}
                {cell_id && cell_id !== cell.id && (
                  <CellLink id={cell_id}>Go to the cause</CellLink>
                )}
              </div>
            ))}
            {causes.length > MAX_CAUSES && `And ${causes.length - MAX_CAUSES} more.`}
          </Notice>
        </div>
      )}
    </>
  );
}
