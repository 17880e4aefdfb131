import type { Cell } from "../state/cell";
import { useSettled } from "../ui/hooks";
import { Notice } from "../ui/Notice";

/** Half-typed code is seldom valid, and a notice that comes and goes makes the page jump. */
const TYPING_REST_MS = 1200;

/** What is wrong with a cell's text. */
export function CellNotices({ cell }: { cell: Cell }) {
  const { annotation_diagnostics, status, source_hash } = cell.view.value;
  const atRest = useSettled(source_hash, TYPING_REST_MS) === source_hash;
  const diagnostics = annotation_diagnostics.filter(
    ({ code }) => code !== "syntax_error" || (atRest && status !== "error"),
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
    </>
  );
}
