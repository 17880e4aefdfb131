import { StateEffect, type Extension } from "@codemirror/state";
import { ViewPlugin } from "@codemirror/view";
import type { ReadonlySignal } from "@preact/signals";

export const redraw = StateEffect.define();

/** Update the editor when a signal changes, for decorations that are drawn from it. */
export function redrawOn(...signals: ReadonlySignal<unknown>[]): Extension {
  return ViewPlugin.define((view) => {
    // The signal may change during an update, when an editor takes no transaction.
    const update = () => queueMicrotask(() => view.dispatch({ effects: redraw.of(null) }));
    const stops = signals.map((signal) => signal.subscribe(update));
    return { destroy: () => stops.forEach((stop) => stop()) };
  });
}
