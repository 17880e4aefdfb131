import { autocompletion, type CompletionSource } from "@codemirror/autocomplete";
import { globalCompletion, localCompletionSource } from "@codemirror/lang-python";
import { syntaxTree } from "@codemirror/language";
import { StateEffect, StateField, type Extension } from "@codemirror/state";
import { EditorView, keymap, showTooltip, type Tooltip } from "@codemirror/view";
import Anser from "anser";
import type { Cell } from "../state/cell";
import { toPosition } from "../state/codePoints";
import type { Notebook } from "../state/notebook";
import { ask, codeAt } from "./ask";
import { followsCode } from "./basics";

const REPLY_TIMEOUT_MS = 3000;

const ICONS: Record<string, string> = {
  function: "function",
  class: "class",
  module: "namespace",
  keyword: "keyword",
  property: "property",
  param: "property",
};

function completions(notebook: Notebook, cell: Cell): CompletionSource {
  return async (context) => {
    const { state, pos, explicit } = context;
    const inText = /String|Comment|Number/.test(syntaxTree(state).resolveInner(pos, -1).name);
    if (!explicit && (inText || !context.matchBefore(/[\p{L}\w.]$/u))) return null;
    const reply = await ask(notebook, "complete", codeAt(cell, state, pos), REPLY_TIMEOUT_MS);
    if (!reply?.matches.length) return namesInScope(notebook)(context);
    return {
      from: toPosition(state.doc.toString(), reply.cursor_start),
      options: reply.matches.map(({ text, type }) => ({
        label: text,
        type: ICONS[type ?? ""] ?? "variable",
      })),
      validFor: /^\.?\w*$/,
    };
  };
}

/** What can be offered without a kernel: the notebook's names, the cell's own, and builtins. */
function namesInScope(notebook: Notebook): CompletionSource {
  return async (context) => {
    const word = context.matchBefore(/[\p{L}\w]*/u)!;
    if (context.state.sliceDoc(word.from - 1, word.from) === ".") return null;
    const defined = notebook.cells.active.peek().flatMap((one) => one.view.peek().defines);
    const known = [localCompletionSource(context), await globalCompletion(context)];
    const options = [
      ...[...new Set(defined)].map((label) => ({ label, type: "variable" })),
      ...known.flatMap((result) => result?.options ?? []),
    ];
    return { from: word.from, options, validFor: /^[\p{L}\w]*$/u };
  };
}

const setSignature = StateEffect.define<Tooltip | null>();

/** Stays while the cursor is among the arguments of the call it describes. */
const signature = StateField.define<Tooltip | null>({
  create: () => null,
  update(tooltip, { effects, changes, selection, newSelection, state }) {
    for (const effect of effects) if (effect.is(setSignature)) return effect.value;
    if (!tooltip || (changes.empty && !selection)) return tooltip;
    const pos = changes.mapPos(tooltip.pos);
    const { head } = newSelection.main;
    const typed = state.sliceDoc(pos, head);
    const closed = typed.split(")").length > typed.split("(").length;
    return head < pos || closed || typed.includes("\n") ? null : { ...tooltip, pos };
  },
  provide: (field) => showTooltip.from(field),
});

async function showSignature(
  notebook: Notebook,
  cell: Cell,
  view: EditorView,
  fullHelp: boolean,
): Promise<void> {
  const { state } = view;
  const pos = state.selection.main.head;
  const reply = await ask(notebook, "signature", codeAt(cell, state, pos), REPLY_TIMEOUT_MS);
  const cursorLeft = !view.hasFocus || view.state.doc !== state.doc;
  if (!reply?.found || cursorLeft) return;
  const text = Anser.ansiToText(reply.text);
  const brief = /^(?:Init |Call )?signature:\s*(.*?)(?=^\w[\w ]*:|(?![^]))/ims.exec(text)?.[1];
  if (!fullHelp && !brief) return;
  const dom = document.createElement("pre");
  dom.className = "signature";
  dom.textContent = fullHelp ? text : brief!.trim().replace(/\n\s*/g, " ");
  view.dispatch({ effects: setSignature.of({ pos, above: !fullHelp, create: () => ({ dom }) }) });
}

function hideSignature(view: EditorView): boolean {
  if (!view.state.field(signature)) return false;
  view.dispatch({ effects: setSignature.of(null) });
  return true;
}

export const COMPLETION_OPTIONS = { selectOnOpen: false, interactionDelay: 0 };

/** Completion as one types, the signature after an opening bracket, and help on Shift-Tab. */
export function kernelHelp(notebook: Notebook, cell: Cell): Extension {
  return [
    autocompletion({ ...COMPLETION_OPTIONS, override: [completions(notebook, cell)] }),
    signature,
    EditorView.focusChangeEffect.of((_, focused) => (focused ? null : setSignature.of(null))),
    EditorView.updateListener.of(({ view, state, transactions }) => {
      const { head } = state.selection.main;
      const typed = transactions.some((transaction) => transaction.isUserEvent("input.type"));
      if (typed && state.sliceDoc(head - 1, head) === "(")
        void showSignature(notebook, cell, view, false);
    }),
    keymap.of([
      { key: "Escape", run: hideSignature },
      {
        key: "Shift-Tab",
        run: (view) => followsCode(view) && Boolean(showSignature(notebook, cell, view, true)),
      },
    ]),
  ];
}
