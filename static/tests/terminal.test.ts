import { expect, test } from "vitest";
import { Terminal } from "../src/state/terminal";

function written(...chunks: string[]): Terminal {
  const terminal = new Terminal();
  chunks.forEach((chunk) => terminal.write(chunk));
  return terminal;
}

test.each([
  ["chunks join on a line", ["a", "b\nc"], ["ab", "c"]],
  ["a carriage return overwrites only as far as the new text", ["12345\rab"], ["ab345"]],
  ["a CRLF split across chunks keeps the line", ["a\r", "\nb"], ["a", "b"]],
  ["backspace moves back", ["abc\b\bX"], ["aXc"]],
  ["backspace stops at the margin", ["a\b\b\bX"], ["X"]],
  ["cursor up redraws an outer progress bar", ["10%\nin\x1b[A\r20%\nIN"], ["20%", "IN"]],
  ["cursor up takes a count", ["a\nb\nc\n\x1b[2AX"], ["a", "X", "c", ""]],
  ["cursor up stops at the top", ["a\n\x1b[9AX"], ["X", ""]],
  ["erase to the end of the line", ["12345\rab\x1b[K"], ["ab"]],
  ["erase the whole line", ["12345\x1b[2K"], [""]],
  ["colour codes stay", ["\x1b[31mred\x1b[0m"], ["\x1b[31mred\x1b[0m"]],
  ["a coloured line is replaced whole", ["\x1b[31mlong red\x1b[0m\rok"], ["ok"]],
])("%s", (_, chunks, lines) => {
  expect(written(...chunks).lines).toEqual(lines);
});

test.each([
  [15_000, 0],
  [15_001, 5_001],
])("of %i lines, the first %i are dropped", (count, dropped) => {
  const terminal = written(Array.from({ length: count }, (_, n) => n).join("\n"), "!");
  expect(terminal.dropped).toBe(dropped);
  expect([terminal.lines[0], terminal.lines.at(-1)]).toEqual([`${dropped}`, `${count - 1}!`]);
});

test.each([
  [20_000, false],
  [20_001, true],
])("a line of %i characters is clipped: %s", (length, clipped) => {
  expect(written("x".repeat(length))).toMatchObject({ clipped, lines: ["x".repeat(20_000)] });
});
