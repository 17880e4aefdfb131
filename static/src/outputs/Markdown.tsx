import { highlightCode } from "@lezer/highlight";
import { Marked, type TokenizerAndRendererExtension } from "marked";
import { useLayoutEffect, useRef } from "preact/hooks";
import { highlighter, KINDS } from "../editor/languages";
import type { Cell } from "../state/cell";
import { decoded } from "./addresses";
import { suitColoursToTheme } from "./colours";
import { formulaAtStart, markFormulas, OPENING, placeholder, typesetAll } from "./formulas";
import { resolveFileUrls, useFileUrl, withAttachments, type Attachments } from "./pictures";
import { sanitize } from "./sanitize";
import "./prose.css";

/** Sets maths aside before Markdown can read its underscores as emphasis. */
function maths(level: "inline" | "block"): TokenizerAndRendererExtension {
  return {
    name: `${level}Maths`,
    level,
    start: (text) => (level === "inline" ? OPENING.exec(text)?.index : undefined),
    tokenizer(text) {
      const formula = formulaAtStart(text, "prose");
      if (!formula || (level === "block" && !formula.display)) return undefined;
      return { type: `${level}Maths`, raw: formula.raw, formula };
    },
    renderer: ({ formula }) => placeholder(formula).outerHTML,
  };
}

const parser = new Marked({
  extensions: [maths("block"), maths("inline")],
  renderer: {
    code({ text, lang = "" }) {
      const code = Object.assign(document.createElement("code"), { textContent: text });
      code.dataset.language = lang;
      return `<pre>${code.outerHTML}</pre>`;
    },
  },
});

/** Colour the text of an element by its `data-language`. */
export function highlight(code: HTMLElement): void {
  const grammar = KINDS[code.dataset.language!]?.grammar;
  if (!grammar) return;
  const text = code.textContent;
  const put = (textContent: string, className = "") =>
    code.append(Object.assign(document.createElement("span"), { textContent, className }));
  code.replaceChildren();
  highlightCode(text, grammar.language.parser.parse(text), highlighter, put, () => put("\n"));
}

/** A Markdown cell with its attachments, or a raw cell as it is. */
export function CellProse({ cell }: { cell: Cell }) {
  const { raw, attachments } = cell.view.value;
  const text = cell.draft.text.value;
  if (raw) return <pre class="source-text">{text}</pre>;
  return <Markdown text={text} attachments={attachments ?? undefined} />;
}

export function parseMarkdown(text: string, attachments?: Attachments): DocumentFragment {
  return sanitize(withAttachments(parser.parse(text, { async: false }), attachments));
}

export function Markdown({ text, attachments }: { text: string; attachments?: Attachments }) {
  const fileUrl = useFileUrl();
  const host = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    const content = parseMarkdown(text, attachments);
    resolveFileUrls(content, fileUrl);
    content.querySelectorAll<HTMLElement>("[data-language]").forEach(highlight);
    typesetAll([...content.querySelectorAll<HTMLElement>("[data-maths]")]);
    host.current!.replaceChildren(content);
    suitColoursToTheme(host.current!);
  }, [text, attachments, fileUrl]);
  return <div class="prose contained" ref={host} onClick={followHeadingLink} />;
}

/** The page's own hash is its route, so a link to a heading is followed here, not by the browser. */
function followHeadingLink(event: MouseEvent): void {
  const href = (event.target as Element).closest("a")?.getAttribute("href");
  if (!href?.startsWith("#")) return;
  event.preventDefault();
  const slug = (text: string) => text.toLowerCase().replace(/[^\p{L}\d]/gu, "");
  [...document.querySelectorAll(".prose :is(h1, h2, h3, h4, h5, h6)")]
    .find((heading) => slug(heading.textContent) === slug(decoded(href)))
    ?.scrollIntoView({ block: "center" });
}

/** A `text/latex` item: text with formulas in it, or else one formula with no delimiters. */
export function Latex({ text }: { text: string }) {
  const host = useRef<HTMLDivElement>(null);
  const source = text.trim();
  useLayoutEffect(() => typesetAll(markLatex(host.current!, source)), [source]);
  return <div class="prose contained" ref={host} />;
}

/** Put the source in the element, with a placeholder for each formula, and return those. */
export function markLatex(element: HTMLElement, source: string): HTMLElement[] {
  element.textContent = source;
  const formulas = markFormulas(element, "latex");
  if (!formulas.length) {
    formulas.push(placeholder({ raw: source, tex: source, display: true }));
    element.replaceChildren(...formulas);
  }
  return formulas;
}
