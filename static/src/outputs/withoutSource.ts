import type { Block } from "../state/output";

// eslint-disable-next-line no-control-regex
const COLOURS = /\x1b\[[\d;]*m/g;
const TRACEBACK = /^(-{20,}\n)?.*Traceback \(most recent call last\)[^]*/m;
const EXCEPTION = /^[A-Za-z_][\w.]*(: .*)?$/;
const WARNING = /^.+:\d+: (\w*Warning: .*\n(?:(?! {2}).*\n)*?) {2}\S.*\n?/gm;
const DEBUGGER = /^> \S.*\(\d+\).*\(\).*\n(?:(?:-+>| +\d+).*\n|\n)*/gm;

/** Console text without the source that tracebacks, warnings and debuggers quote. */
export function withoutSource(text: string): string {
  const plain = text.replace(COLOURS, "");
  const lastLine = (traceback: string) =>
    `${traceback.split("\n").findLast((line) => EXCEPTION.test(line)) ?? "An error occurred."}\n`;
  const cleaned = plain
    .replace(/^Exception in thread .*\n/gm, "")
    .replace(TRACEBACK, lastLine)
    .replace(WARNING, "$1")
    .replace(DEBUGGER, "")
    .replace(/^ipdb> continue$\n?/gm, "");
  return cleaned === plain ? text : cleaned;
}

/** A cell's output for the app view. `interact` returns its function, which is left out too. */
export function blocksWithoutSource(blocks: Block[]): Block[] {
  return blocks.flatMap((block): Block[] => {
    if (block.kind !== "display") {
      const text = withoutSource(block.terminal.lines.join("\n"));
      const terminal = { ...block.terminal, lines: text.split("\n") };
      return text.trim() ? [{ ...block, terminal }] : [];
    }
    const { metadata, content_type } = block.display;
    const error = metadata.strata_error as { ename: string; evalue: string } | undefined;
    if (!error) return content_type === "module/cell" ? [] : [block];
    const text = `${error.ename}: ${error.evalue}`;
    return [
      { ...block, display: { ...block.display, data: { "text/plain": text }, data_urls: {} } },
    ];
  });
}
