import { forEachDiagnostic, linter, setDiagnostics, type Diagnostic } from "@codemirror/lint";
import type { EditorState } from "@codemirror/state";
import type { EditorView } from "@codemirror/view";
import { computed } from "@preact/signals";
import type { CellDiagnostic } from "../protocol.generated";
import type { Cell } from "../state/cell";
import { toPosition } from "../state/codePoints";

/** Part of every configuration, so that a new one keeps the underlines. */
export const underlines = linter(null);

/** Underline the notebook's own diagnostics, and those of ruff and ty. Returns stop functions. */
export function bindUnderlines(cell: Cell, view: EditorView): (() => void)[] {
  return [
    computed(() => cell.view.value.annotation_diagnostics).subscribe((found) => {
      const lines = found.flatMap((one) => wholeLine(one, view.state));
      replace(view, lines, ({ source }) => !source);
    }),
    cell.lint.subscribe((lint) => {
      const { source: text, hash } = cell.draft.base.peek();
      // After more typing, the underlines that are there have moved with it, and are the best guess.
      if (lint && (lint.source_hash !== hash || text !== view.state.doc.toString())) return;
      const found = (lint?.diagnostics ?? []).map(({ start, end, ...rest }) => ({
        ...rest,
        from: toPosition(text, start),
        to: toPosition(text, end),
      }));
      replace(view, found, ({ source }) => Boolean(source));
    }),
  ];
}

function replace(view: EditorView, found: Diagnostic[], isOld: (one: Diagnostic) => boolean): void {
  const all = [...found];
  let changes = found.length;
  forEachDiagnostic(view.state, (one, from, to) =>
    isOld(one) ? changes++ : all.push({ ...one, from, to }),
  );
  if (changes) view.dispatch(setDiagnostics(view.state, all));
}

function wholeLine(
  { line, severity, message }: CellDiagnostic,
  { doc }: EditorState,
): Diagnostic[] {
  if (!line || line > doc.lines) return [];
  const { from, to } = doc.line(line);
  return [{ from, to, message, severity: severity === "warn" ? "warning" : severity }];
}
