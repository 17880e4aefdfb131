import { expect, test } from "vitest";
import { compile, matchesIn, replaced } from "../src/editor/search";

const PLAIN = { matchCase: false, wholeWord: false, regex: false };
const pattern = (text: string, options = {}) => compile({ ...PLAIN, ...options, text }) as RegExp;

test("plain text matches only itself", () => {
  expect(matchesIn("a.b axb (A.B) 😀", pattern("(a.b) 😀"))).toEqual([{ from: 8, to: 16 }]);
  expect(replaced("a\\n", pattern("a\\"), "$&\\n", false)).toBe("$&\\nn");
});

test("a whole word is found through alternatives and beside accents", () => {
  const wanted = pattern("a|ab", { wholeWord: true, regex: true });
  expect(matchesIn("ab éa a_ a", wanted).map(({ from }) => from)).toEqual([0, 9]);
});

test("an expression keeps emoji whole, and sees the text around one match", () => {
  expect(replaced("😀x\ny", pattern("^.", { regex: true }), "<$&>\\t", true)).toBe(
    "<😀>\tx\n<y>\t",
  );
  expect(replaced("ab ab", pattern("(?<=a)(b)", { regex: true }), "$1$1", true, 4)).toBe("ab abb");
  expect(replaced("a\\-", pattern("\\\\\\-", { regex: true }), "", true)).toBe("a");
});
