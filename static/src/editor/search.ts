import { computed, signal } from "@preact/signals";

/** What to look for across the notebook. */
export interface Search {
  text: string;
  matchCase: boolean;
  wholeWord: boolean;
  regex: boolean;
}

export interface Match {
  from: number;
  to: number;
}

const WORD = "[\\p{L}\\p{M}\\p{N}_]";

/** It outlasts the panel, so that opening that again finds the last search. */
export const search = signal<Search>({
  text: "",
  matchCase: false,
  wholeWord: false,
  regex: false,
});
export const pattern = computed(() => compile(search.value));

/** Null for an empty search, and the error for an expression that is not valid. */
export function compile({ text, matchCase, wholeWord, regex }: Search): RegExp | Error | null {
  if (!text) return null;
  // The `u` flag keeps an emoji whole, but refuses a needless escape such as `\-`.
  const literally = (_: string, sign: string) => `\\u{${sign.codePointAt(0)!.toString(16)}}`;
  const source = text.replace(regex ? /\\([^A-Za-z0-9])/gu : /(\W)/gu, literally);
  const flags = matchCase ? "gmu" : "gimu";
  try {
    const plain = new RegExp(source, flags);
    return wholeWord ? new RegExp(`(?<!${WORD})(?:${source})(?!${WORD})`, flags) : plain;
  } catch (error) {
    return new Error(`Not a regular expression: ${(error as Error).message.split(": ").at(-1)}`);
  }
}

export function matchesIn(text: string, wanted: RegExp): Match[] {
  return [...text.matchAll(wanted)].map(({ 0: found, index }) => ({
    from: index,
    to: index + found.length,
  }));
}

/** `text` with every match replaced, or only the one at `at`. With `regex`, `$1` is a group. */
export function replaced(text: string, wanted: RegExp, by: string, regex: boolean, at?: number) {
  const chosen = at === undefined ? wanted : new RegExp(wanted, wanted.flags.replace("g", "y"));
  chosen.lastIndex = at ?? 0;
  const escapes: Record<string, string> = { n: "\n", t: "\t", "\\": "\\" };
  if (!regex) return text.replace(chosen, () => by);
  return text.replace(
    chosen,
    by.replace(/\\([nt\\])/g, (_, sign: string) => escapes[sign]!),
  );
}
