import { signal } from "@preact/signals";
import { dequal } from "dequal";
import type { CellView, Display } from "../protocol.generated";
import { Terminal, type ConsoleText } from "./terminal";

type Stream = "stdout" | "stderr";
/** A stretch of one console stream, or one display. */
export type Block<Text = ConsoleText> =
  { kind: Stream; terminal: Text } | { kind: "display"; index: number; display: Display };

/** The whole output of a finished run. */
export interface RunOutput {
  stdout: string;
  stderr: string;
  displays: Display[];
  order: CellView["output_order"];
}

const MAX_BLOCKS = 500;
const REDRAW_MS = 60;

/** A cell's output in the order it was made. A flood of frames costs one redraw per interval. */
export class CellOutput {
  /** What components draw: a copy of the blocks, taken at most once per interval. */
  readonly shown = signal<{ blocks: Block[]; dropped: number }>({ blocks: [], dropped: 0 });
  /** Whether `shown` is the previous run's. It stays until new output comes, so the page is still. */
  readonly superseded = signal(false);
  /** The complete text, which is known only between runs. */
  result: RunOutput | null = null;
  private blocks: Block<Terminal>[] = [];
  private dropped = 0;
  private timer = 0;

  begin(): void {
    this.reset();
    clearTimeout(this.timer);
    this.timer = 0;
    this.superseded.value = true;
  }

  clear(): void {
    this.reset();
    this.publishSoon();
  }

  write(stream: Stream, text: string): void {
    this.append(stream, text);
    this.publishSoon();
  }

  display(index: number, display: Display): void {
    const at = this.blocks.findLastIndex((old) => old.kind === "display" && old.index === index);
    if (at >= 0) this.blocks[at] = { kind: "display", index, display };
    else this.push({ kind: "display", index, display });
    this.publishSoon();
  }

  /** Show a whole result in place of what was streamed. */
  replace(result: RunOutput): void {
    if (dequal(result, this.result)) return;
    const drawn = displaysOf([...this.shown.peek().blocks, ...this.blocks]);
    const take = { stdout: sliceReader(result.stdout), stderr: sliceReader(result.stderr) };
    this.reset();
    for (const span of result.order) {
      if (span.kind !== "display") this.append(span.kind, take[span.kind](span.length));
      else if (span.index < result.displays.length) {
        const display = reuseEqualData(result.displays[span.index]!, drawn.get(span.index));
        this.push({ ...span, display });
      }
    }
    this.result = result;
    this.publish();
  }

  publish(): void {
    clearTimeout(this.timer);
    this.timer = 0;
    this.superseded.value = false;
    const blocks = this.blocks.map((block) =>
      block.kind === "display" ? block : { kind: block.kind, terminal: block.terminal.text },
    );
    this.shown.value = { blocks, dropped: this.dropped };
  }

  private reset(): void {
    this.blocks = [];
    this.dropped = 0;
    this.result = null;
  }

  private append(kind: Stream, text: string): void {
    if (!text) return;
    let last = this.blocks.at(-1);
    if (last?.kind !== kind) this.push((last = { kind, terminal: new Terminal() }));
    last.terminal.write(text);
  }

  private push(block: Block<Terminal>): void {
    if (this.blocks.push(block) <= MAX_BLOCKS) return;
    this.blocks.shift();
    this.dropped++;
  }

  private publishSoon(): void {
    this.result = null;
    this.timer ||= window.setTimeout(() => this.publish(), REDRAW_MS);
  }
}

function displaysOf(blocks: Block[]): Map<number, Display> {
  return new Map(blocks.flatMap((b) => (b.kind === "display" ? [[b.index, b.display]] : [])));
}

/** Renderers redraw when `data` is a new object, which would reset a chart's zoom for nothing. */
function reuseEqualData(display: Display, drawn: Display | undefined): Display {
  return drawn && dequal(drawn.data, display.data) ? { ...display, data: drawn.data } : display;
}

/** Successive slices of `text`, measured in code points as the server measures them. */
function sliceReader(text: string): (length: number) => string {
  let end = 0;
  return (length) => {
    const start = end;
    for (let taken = 0; taken < length && end < text.length; taken++) {
      end += text.codePointAt(end)! > 0xffff ? 2 : 1;
    }
    return text.slice(start, end);
  };
}
