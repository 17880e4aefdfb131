import { Decoration, EditorView } from "@codemirror/view";
import { redrawOn } from "./redraw";
import { matchesIn, pattern } from "./search";

const MAX_MARKS = 1000;
const match = Decoration.mark({ class: "match" });
const current = Decoration.mark({ class: "match current" });

const extension = [
  redrawOn(pattern),
  EditorView.theme({
    ".match": { background: "color-mix(in oklab, var(--warn) 25%, transparent)" },
    ".cell.selected & .match.current": { outline: "1.5px solid var(--warn)" },
  }),
  EditorView.decorations.of(({ state }) => {
    const [wanted, { main }] = [pattern.peek(), state.selection];
    if (!(wanted instanceof RegExp)) return Decoration.none;
    const found = matchesIn(state.doc.toString(), wanted).filter(({ from, to }) => from < to);
    return Decoration.set(
      found
        .slice(0, MAX_MARKS)
        .map(({ from, to }) =>
          (from === main.from && to === main.to ? current : match).range(from, to),
        ),
    );
  }),
];

/** Marks what the Find panel is looking for. */
export const addon = () => extension;
