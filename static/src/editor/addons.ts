import type { Extension } from "@codemirror/state";
import { EditorView, hoverTooltip } from "@codemirror/view";
import { signal } from "@preact/signals";
import type { Cell } from "../state/cell";
import type { Notebook } from "../state/notebook";
import { toastOnError } from "../ui/toasts";

/** A part of the editor whose code is fetched only when it is first wanted. */
type Addon = (notebook: Notebook, cell: Cell) => Extension;

/** The result gives the addon once it has arrived, and redraws whoever asked before that. */
function lazy(load: () => Promise<{ addon: Addon }>): () => Addon | null {
  const loaded = signal<Addon | null>(null);
  let loading: unknown;
  return () => {
    loading ??= toastOnError(load().then(({ addon }) => (loaded.value = addon)));
    return loaded.value;
  };
}

export const ADDONS = {
  vim: lazy(() => import("./vim")),
  breakpoints: lazy(() => import("./breakpoints")),
  matches: lazy(() => import("./matches")),
};

export const codeTools = () => import("./codeTools");

/**
 * Diagnostics, types and docs under the pointer, and the definition on a click with Ctrl or ⌘.
 * These are in place from the start: reconfiguring an editor as it gets the focus loses its selection.
 */
export function codeToolTriggers(notebook: Notebook, cell: Cell): Extension {
  return [
    hoverTooltip(
      async ({ state }, position) => (await codeTools()).describe(notebook, cell, state, position),
      { hideOnChange: true, hoverTime: 500 },
    ),
    EditorView.domEventHandlers({
      focus: () =>
        void codeTools().then(
          ({ startLinting }) => startLinting(notebook),
          () => {},
        ),
      mousedown(event, view) {
        const position = (event.ctrlKey || event.metaKey) && view.posAtCoords(event);
        if (typeof position !== "number" || event.button || event.altKey) return false;
        const { state } = view;
        void toastOnError(
          codeTools().then((tools) => tools.goToDefinition(notebook, cell, state, position)),
        );
        return true;
      },
    }),
    EditorView.clickAddsSelectionRange.of((event) => event.altKey),
  ];
}
