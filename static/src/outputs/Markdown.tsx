import { highlightCode } from "@lezer/highlight";
import { Marked, type TokenizerAndRendererExtension } from "marked";
import { useLayoutEffect, useRef } from "preact/hooks";
import { highlighter, KINDS } from "../editor/languages";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { resolveImageUrls, withAttachments, type Attachments } from "./pictures";
import { sanitize } from "./sanitize";
import "./prose.css";

// As in Pandoc, a dollar next to a space or before a digit is money.
const INLINE = /^(?:\$(?![\s$])((?:\\.|[^\\$])+?)(?<!\s)\$(?!\d)|\\\(([^]+?)\\\))/;
const DISPLAY = /^(?:\$\$([^]+?)\$\$|(\\begin\{([a-z]+\*?)\}[^]+?\\end\{\3\}))/;

/** Sets maths aside before Markdown can read its underscores as emphasis. */
function maths(level: "inline" | "block"): TokenizerAndRendererExtension {
  return {
    name: `${level}Maths`,
    level,
    start: (text) => (level === "inline" ? /\$|\\\(|\\begin/.exec(text)?.index : undefined),
    tokenizer(text) {
      const display = DISPLAY.exec(text);
      const match = display ?? (level === "inline" ? INLINE.exec(text) : null);
      if (!match) return undefined;
      const mode = display ? "display" : "inline";
      return { type: `${level}Maths`, raw: match[0], tex: match[1] ?? match[2], mode };
    },
    renderer({ tex, mode }) {
      const span = Object.assign(document.createElement("span"), { textContent: tex });
      span.dataset.maths = mode;
      return span.outerHTML;
    },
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

function highlight(code: HTMLElement): void {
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

export function Markdown({ text, attachments }: { text: string; attachments?: Attachments }) {
  const notebook = useNotebook();
  const host = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    const content = sanitize(withAttachments(parser.parse(text, { async: false }), attachments));
    resolveImageUrls(content, notebook);
    content.querySelectorAll<HTMLElement>("[data-language]").forEach(highlight);
    const formulas = content.querySelectorAll<HTMLElement>("[data-maths]");
    if (formulas.length) void import("./maths").then(({ typeset }) => formulas.forEach(typeset));
    host.current!.replaceChildren(content);
  }, [text, attachments, notebook]);
  return <div class="prose contained" ref={host} onClick={followHeadingLink} />;
}

/** The page's own hash is its route, so a link to a heading is followed here, not by the browser. */
function followHeadingLink(event: MouseEvent): void {
  const href = (event.target as Element).closest("a")?.getAttribute("href");
  if (!href?.startsWith("#")) return;
  event.preventDefault();
  const slug = (text: string) => text.toLowerCase().replace(/[^\p{L}\d]/gu, "");
  [...document.querySelectorAll(".prose :is(h1, h2, h3, h4, h5, h6)")]
    .find((heading) => slug(heading.textContent) === slug(decodeURIComponent(href)))
    ?.scrollIntoView({ block: "center" });
}

/** A `text/latex` item, which may or may not come with its delimiters. */
export function Latex({ text }: { text: string }) {
  const bare = text.trim().replace(/^\\\[([^]*)\\\]$/, "$1");
  return <Markdown text={bare.includes("$") ? bare : `$$${bare}$$`} />;
}
