import {
  acceptCompletion,
  closeBrackets,
  closeBracketsKeymap,
  currentCompletions,
  moveCompletionSelection,
  selectedCompletionIndex,
  startCompletion,
} from "@codemirror/autocomplete";
import { defaultKeymap, history, historyKeymap, indentWithTab } from "@codemirror/commands";
import {
  bracketMatching,
  indentOnInput,
  indentUnit,
  syntaxHighlighting,
} from "@codemirror/language";
import {
  closeSearchPanel,
  highlightSelectionMatches,
  openSearchPanel,
  selectNextOccurrence,
} from "@codemirror/search";
import { EditorState } from "@codemirror/state";
import { drawSelection, EditorView, highlightSpecialChars, keymap } from "@codemirror/view";
import { highlighter } from "./languages";

/** Whether the cursor follows some code on its line, where Tab means help, not indentation. */
export function followsCode({ state }: EditorView): boolean {
  const { empty, head } = state.selection.main;
  return empty && /\S/.test(state.sliceDoc(state.doc.lineAt(head).from, head));
}

/** Suggestions open with none chosen, so that Enter stays a line break. Tab takes the first. */
function completeWithTab(view: EditorView): boolean {
  if (!currentCompletions(view.state).length) return followsCode(view) && startCompletion(view);
  if (selectedCompletionIndex(view.state) === null) moveCompletionSelection(true)(view);
  acceptCompletion(view);
  return true;
}

/** What every editor has, whatever its language. */
export const basics = [
  history(),
  drawSelection(),
  highlightSpecialChars(),
  highlightSelectionMatches(),
  bracketMatching(),
  closeBrackets(),
  indentOnInput(),
  indentUnit.of("    "),
  syntaxHighlighting(highlighter),
  EditorState.allowMultipleSelections.of(true),
  EditorView.lineWrapping,
  // Keeps the cursor clear of the top bar.
  EditorView.scrollMargins.of(() => ({ top: 64, bottom: 32 })),
  keymap.of([
    { key: "Tab", run: completeWithTab },
    { key: "Mod-d", run: selectNextOccurrence, preventDefault: true },
    { key: "Mod-Shift-f", run: openSearchPanel, preventDefault: true },
    { key: "Escape", run: closeSearchPanel, scope: "editor search-panel" },
    indentWithTab,
    ...closeBracketsKeymap,
    ...defaultKeymap,
    ...historyKeymap,
  ]),
];
