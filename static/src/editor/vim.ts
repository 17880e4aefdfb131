import { closeCompletion } from "@codemirror/autocomplete";
import { Prec } from "@codemirror/state";
import { EditorView } from "@codemirror/view";
import { getCM, Vim, vim } from "@replit/codemirror-vim";
import type { Cell } from "../state/cell";
import type { Notebook } from "../state/notebook";
import { leaveEditor, moveToNeighbour } from "./neighbours";

// Cells are saved as they are typed, and the editor saves as it loses the focus.
const leave = ({ cm6 }: { cm6: EditorView }) =>
  setTimeout(() => cm6.contentDOM.dispatchEvent(new KeyboardEvent("keydown", { key: "Escape" })));
Vim.defineEx("write", "w", () => {});
Vim.defineEx("quit", "q", leave);
Vim.defineEx("wq", "wq", leave);

const STEPS: Record<string, 1 | -1> = { j: 1, ArrowDown: 1, k: -1, ArrowUp: -1 };

const theme = EditorView.theme({
  ".cm-fat-cursor": {
    background: "color-mix(in oklab, var(--accent) 55%, transparent) !important",
  },
  "&:not(.cm-focused) .cm-fat-cursor": { display: "none" },
});

/** Vim's keys. In its normal mode, Esc goes on to command mode, and j and k cross cells. */
export const addon = (notebook: Notebook, cell: Cell) =>
  Prec.high([
    EditorView.domEventHandlers({
      keydown({ key, ctrlKey, metaKey, altKey, isComposing }, view) {
        const state = getCM(view)?.state.vim;
        if (!state || ctrlKey || metaKey || altKey || isComposing) return false;
        if (key === "Escape") closeCompletion(view);
        const { keyBuffer, operator } = state.inputState;
        if (state.insertMode || state.visualMode || keyBuffer.length || operator) return false;
        if (key === "Escape") leaveEditor(notebook, cell);
        return (
          key === "Escape" || (key in STEPS && moveToNeighbour(notebook, cell, view, STEPS[key]!))
        );
      },
    }),
    vim(),
    // An Esc that only dropped a half-typed command must not leave the editor too.
    EditorView.domEventHandlers({ keydown: ({ key }) => key === "Escape" }),
    theme,
  ]);
