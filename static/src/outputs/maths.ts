import katex from "katex";
import "katex/dist/katex.min.css";

/** Replace an element's TeX with its typeset form. KaTeX's default allows no links or HTML. */
export function typeset(element: HTMLElement): void {
  katex.render(element.textContent, element, {
    displayMode: element.dataset.maths === "display",
    throwOnError: false,
    strict: false,
  });
}
