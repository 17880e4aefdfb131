import { markFormulas } from "../outputs/formulas";
import { markLatex, parseMarkdown } from "../outputs/Markdown";
import type { PageServices } from "./messages";

/** The page's own Markdown and maths, for a frame. It has no KaTeX fonts, so it gets MathML. */
export const typesetToMarkup: PageServices["typeset"] = async (text, kind) => {
  const holder = document.createElement("div");
  holder.append(kind === "markdown" ? parseMarkdown(text) : text);
  if (kind === "text") markFormulas(holder, "prose");
  if (kind === "latex") markLatex(holder, text.trim());
  for (const formula of holder.querySelectorAll<HTMLElement>("[data-maths]")) {
    (await import("../outputs/maths")).typeset(formula);
    formula.querySelector(".katex-html")?.remove();
  }
  return holder.innerHTML;
};
