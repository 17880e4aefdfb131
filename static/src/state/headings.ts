import { Lexer, type Token } from "marked";

export interface Heading {
  level: number;
  text: string;
}

const HTML_HEADING = /<h([1-6])\b[^>]*>(.*?)<\/h\1>/gis;

/** The headings of a Markdown text. A `#` in a code block is none, and nor is an annotation. */
export function headingsIn(markdown: string): Heading[] {
  return Lexer.lex(markdown).flatMap((token) => {
    if (token.type === "heading" && !/^@\w/.test(token.text)) {
      return { level: token.depth as number, text: plainText(token) };
    }
    const tags = token.type === "html" ? [...token.raw.matchAll(HTML_HEADING)] : [];
    return tags.map(([, level, html]) => ({ level: +level!, text: html!.replace(/<.*?>/g, "") }));
  });
}

function plainText(token: Token): string {
  if ("tokens" in token && token.tokens) return token.tokens.map(plainText).join("");
  return token.type !== "html" && "text" in token ? (token.text as string) : "";
}
