import { isolateHistory } from "@codemirror/commands";
import {
  EditorState,
  StateEffect,
  type ChangeSpec,
  type Extension,
  type TransactionSpec,
} from "@codemirror/state";
import { EditorView } from "@codemirror/view";
import type { ReadonlySignal } from "@preact/signals";
import { diffWordsWithSpace } from "diff";
import { useLayoutEffect, useRef } from "preact/hooks";
import { basics } from "./basics";
import "./editor.css";

interface Props {
  text: ReadonlySignal<string>;
  onEdit: (text: string) => void;
  /** A new value reconfigures the editor, so memoise it. */
  extensions: Extension;
  /** Holds the state between one mounting and the next. */
  saved?: { state?: EditorState };
  /** Called with each new view. May return a function to call before the view is destroyed. */
  onView?: (view: EditorView) => (() => void) | void;
}

/** A CodeMirror editor bound to `text`. An outside change leaves the cursor on the same words. */
export function CodeEditor({ text, onEdit, extensions, saved = {}, onView }: Props) {
  const host = useRef<HTMLDivElement>(null);
  const editor = useRef<EditorView | null>(null);

  useLayoutEffect(() => {
    const view = new EditorView({
      parent: host.current!,
      state: saved.state ?? EditorState.create({ doc: text.peek() }),
    });
    editor.current = view;
    const unsubscribe = text.subscribe((wanted) => {
      const shown = view.state.doc.toString();
      if (wanted !== shown) view.dispatch(externalEdit(shown, wanted));
    });
    return () => {
      unsubscribe();
      saved.state = view.state;
      view.destroy();
    };
  }, [text]);

  useLayoutEffect(() => {
    const listener = EditorView.updateListener.of(({ docChanged, state }) => {
      if (docChanged && state.doc.toString() !== text.peek()) onEdit(state.doc.toString());
    });
    editor.current!.dispatch({
      effects: StateEffect.reconfigure.of([extensions, basics, listener]),
    });
  }, [text, extensions]);

  useLayoutEffect(() => onView?.(editor.current!), [text]);

  return <div class="code-editor" ref={host} />;
}

/** The smallest changes that turn `shown` into `wanted`, as one step of the undo history. */
function externalEdit(shown: string, wanted: string): TransactionSpec {
  const annotations = isolateHistory.of("full");
  const parts = diffWordsWithSpace(shown, wanted, { timeout: 50 });
  if (!parts) return { changes: { from: 0, to: shown.length, insert: wanted }, annotations };
  const changes: ChangeSpec[] = [];
  let from = 0;
  for (const { added, removed, value } of parts) {
    if (added) changes.push({ from, insert: value });
    if (removed) changes.push({ from, to: from + value.length });
    if (!added) from += value.length;
  }
  return { changes, annotations };
}

export function focusedEditor(): EditorView | null {
  const root = document.activeElement?.closest<HTMLElement>(".cm-editor");
  return root ? EditorView.findFromDOM(root) : null;
}
