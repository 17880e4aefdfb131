import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { useDebounced } from "../ui/hooks";
import { Notice } from "../ui/Notice";

/** Half-typed code is seldom valid, and a notice that comes and goes makes the page jump. */
const TYPING_PAUSE_MS = 1200;

/** A cell's diagnostics. A syntax error is shown only after a pause in typing. */
export function CellNotices({ cell }: { cell: Cell }) {
  const notebook = useNotebook();
  const { annotation_diagnostics, status, source_hash } = cell.view.value;
  const typingPaused = useDebounced(source_hash, TYPING_PAUSE_MS) === source_hash;
  const diagnostics = annotation_diagnostics.filter(
    ({ code }) => code !== "syntax_error" || (typingPaused && status !== "error"),
  );
  return (
    <>
      {diagnostics.map(({ severity, message, line }) => (
        <Notice tone={severity}>
          {line !== null && (
            <>
              <button class="link" onClick={() => notebook.cells.focus(cell, { line })}>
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
