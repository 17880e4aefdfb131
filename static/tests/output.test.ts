import { expect, test, vi } from "vitest";
import type { Display } from "../src/protocol.generated";
import { CellOutput, type RunOutput } from "../src/state/output";

const display = (text: string) => ({ data: { "text/plain": text } }) as unknown as Display;
const EMPTY: RunOutput = { stdout: "", stderr: "", displays: [], order: [] };

function shown(output: CellOutput): string[] {
  return output.shown.value.blocks.map((block) =>
    block.kind === "display"
      ? `display ${block.display.data["text/plain"]}`
      : `${block.kind} ${block.terminal.lines.join("|")}`,
  );
}

test.each<[string, Partial<RunOutput>, string[]]>([
  [
    "streams and displays interleave",
    {
      stdout: "abcd",
      stderr: "E",
      displays: [display("D")],
      order: [
        { kind: "stdout", length: 2 },
        { kind: "display", index: 0 },
        { kind: "stderr", length: 1 },
        { kind: "stdout", length: 2 },
      ],
    },
    ["stdout ab", "display D", "stderr E", "stdout cd"],
  ],
  [
    "lengths count code points",
    {
      stdout: "😀ab",
      stderr: "E",
      order: [
        { kind: "stdout", length: 2 },
        { kind: "stderr", length: 1 },
        { kind: "stdout", length: 1 },
      ],
    },
    ["stdout 😀a", "stderr E", "stdout b"],
  ],
  ["a missing display is skipped", { order: [{ kind: "display", index: 0 }] }, []],
])("in a whole result, %s", (_, result, expected) => {
  const output = new CellOutput();
  output.write("stdout", "streamed");
  output.replace({ ...EMPTY, ...result });
  expect(shown(output)).toEqual(expected);
});

test("many writes cost one redraw", () => {
  const output = new CellOutput();
  const redraws: string[][] = [];
  output.shown.subscribe(() => redraws.push(shown(output)));
  for (const text of ["a", "b\n", "c"]) output.write("stdout", text);
  vi.runAllTimers();
  expect(redraws).toEqual([[], ["stdout ab|c"]]);
});

test("a display is updated in place, and clear removes everything", () => {
  const output = new CellOutput();
  output.display(0, display("old"));
  output.write("stdout", "text");
  output.display(0, display("new"));
  vi.runAllTimers();
  expect(shown(output)).toEqual(["display new", "stdout text"]);
  output.clear();
  vi.runAllTimers();
  expect(shown(output)).toEqual([]);
});

test("the last run's output stays until the next run has some", () => {
  const output = new CellOutput();
  output.replace({ ...EMPTY, stdout: "old", order: [{ kind: "stdout", length: 3 }] });
  output.begin();
  vi.runAllTimers();
  expect([shown(output), output.superseded.value]).toEqual([["stdout old"], true]);
  output.write("stdout", "new");
  vi.runAllTimers();
  expect([shown(output), output.superseded.value]).toEqual([["stdout new"], false]);
});

test("a display with equal data keeps its object, so a chart is not redrawn", () => {
  const output = new CellOutput();
  const streamed = display("chart");
  output.display(0, streamed);
  output.replace({
    ...EMPTY,
    displays: [display("chart")],
    order: [{ kind: "display", index: 0 }],
  });
  const [block] = output.shown.value.blocks;
  expect(block?.kind === "display" && block.display.data).toBe(streamed.data);
});

test("only the last 500 blocks are kept", () => {
  const output = new CellOutput();
  for (let index = 0; index < 503; index++) output.display(index, display(`${index}`));
  output.publish();
  expect([output.shown.value.dropped, shown(output)[0], shown(output).length]).toEqual([
    3,
    "display 3",
    500,
  ]);
});
