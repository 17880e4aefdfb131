/** Finding TeX in text. Typesetting is in `maths.ts`, which is loaded only when there is some. */

export interface Formula {
  raw: string;
  tex: string;
  display: boolean;
}

/** In prose, dollars may be money and `\[` an escaped bracket. In LaTeX they are always maths. */
type Context = "prose" | "latex";

export const OPENING = /\$|\\{1,2}[([]|\\begin\{/;

// Jupyter's Markdown takes its brackets with two backslashes.
const BRACKETS = /^(\\{1,2})\[([^]+?)\1\]/;
const PARENTHESES = /^(\\{1,2})\(([^]+?)\1\)/;
const DISPLAY = /^(?:\$\$([^]+?)\$\$|\\begin\{([a-zA-Z]+\*?)\}[^]+?\\end\{\2\})/;
const DOLLARS = /^\$((?:\\[^]|[^\\$])+?)\$(\d?)/;
const TEX_SIGN = /[\\^_{=]/;
const NOT_SEARCHED =
  "pre, code, style, textarea, svg, math, [data-maths], .tex2jax_ignore, .mathjax_ignore";

export function formulaAtStart(text: string, context: Context): Formula | null {
  const isLatex = context === "latex";
  let match;
  if ((match = DISPLAY.exec(text))) {
    return { raw: match[0], tex: match[1] ?? match[0], display: true };
  }
  if ((match = PARENTHESES.exec(text))) return { raw: match[0], tex: match[2]!, display: false };
  if ((match = BRACKETS.exec(text))) {
    const tex = match[2]!;
    const isCitation = !isLatex && /^[\p{L}\d@][\p{L}\d\s.,;:@'–-]*$/u.test(tex);
    return isCitation ? null : { raw: match[0], tex, display: true };
  }
  if (!(match = DOLLARS.exec(text))) return null;
  const tex = match[1]!;
  // As in Pandoc, a dollar next to a space or before a digit is money. But `$ x^2 $` is not.
  const isPadded = /^\s/.test(tex) && /\s$/.test(tex) && TEX_SIGN.test(tex);
  const isMoney = !isLatex && (match[2] || tex.includes("`") || (/^\s|\s$/.test(tex) && !isPadded));
  return isMoney ? null : { raw: `$${tex}$`, tex, display: false };
}

/** An element that holds a formula's TeX until it is typeset. */
export function placeholder({ tex, display }: Formula): HTMLElement {
  const span = Object.assign(document.createElement("span"), { textContent: tex });
  span.dataset.maths = display ? "display" : "inline";
  return span;
}

/** Put a placeholder in the place of each formula in the text under `root`, and return them. */
export function markFormulas(root: Node, context: Context): HTMLElement[] {
  const found: HTMLElement[] = [];
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  const nodes: Text[] = [];
  while (walker.nextNode()) nodes.push(walker.currentNode as Text);
  for (let node of nodes) {
    if (!OPENING.test(node.data) || node.parentElement?.closest(NOT_SEARCHED)) continue;
    for (let from = 0, next; (next = node.data.slice(from).search(OPENING)) >= 0;) {
      const start = from + next;
      const isEscaped = node.data[start - 1] === "\\";
      const formula = !isEscaped && formulaAtStart(node.data.slice(start), context);
      from = formula ? 0 : start + 1;
      if (!formula) continue;
      const own = node.splitText(start);
      node = own.splitText(formula.raw.length);
      found.push(placeholder(formula));
      own.replaceWith(found.at(-1)!);
    }
  }
  return found;
}

export function typesetAll(formulas: HTMLElement[]): void {
  if (formulas.length) void import("./maths").then(({ typeset }) => formulas.forEach(typeset));
}

/** Each formula is slotted in from the host, since KaTeX's styles do not reach a shadow root. */
export function typesetInShadow(root: ShadowRoot): void {
  const formulas = markFormulas(root, "prose");
  formulas.forEach((formula, index) => {
    formula.slot = `formula-${index}`;
    formula.replaceWith(Object.assign(document.createElement("slot"), { name: formula.slot }));
  });
  root.host.replaceChildren(...formulas);
  typesetAll(formulas);
}
