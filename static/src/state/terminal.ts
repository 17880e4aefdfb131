const MAX_LINES = 10_000;
const MAX_LINE_LENGTH = 20_000;

// Line breaks, backspace, and the cursor movements that nested progress bars use.
// eslint-disable-next-line no-control-regex
const CONTROLS = /(\r|\n|\x08|\x1b\[\d*[AK])/;

/** A terminal's text at one moment. It never changes, so components can tell when to redraw. */
export interface ConsoleText {
  lines: readonly string[];
  dropped: number;
  clipped: boolean;
}

/** Console text as a terminal would show it, in bounded memory. Colour codes stay in the lines. */
export class Terminal {
  lines = [""];
  /** How many lines fell off the top. */
  dropped = 0;
  /** Whether a line was too long to keep whole. */
  clipped = false;
  private row = 0;
  private column = 0;
  private copy: ConsoleText | null = null;

  get text(): ConsoleText {
    return (this.copy ??= { lines: [...this.lines], dropped: this.dropped, clipped: this.clipped });
  }

  write(text: string): void {
    this.copy = null;
    for (const piece of text.split(CONTROLS)) {
      if (piece === "\n") this.newLine();
      else if (piece === "\r") this.column = 0;
      else if (piece === "\b") this.column = Math.max(0, this.column - 1);
      else if (piece.startsWith("\x1b") && CONTROLS.test(piece)) this.escape(piece);
      else if (piece) this.print(piece);
    }
    // Dropping in batches keeps the cost per line constant.
    if (this.lines.length > MAX_LINES * 1.5) {
      const excess = this.lines.length - MAX_LINES;
      this.lines = this.lines.slice(excess);
      this.dropped += excess;
      this.row = Math.max(0, this.row - excess);
    }
  }

  private newLine(): void {
    this.column = 0;
    if (++this.row === this.lines.length) this.lines.push("");
  }

  private escape(code: string): void {
    const count = Number(code.slice(2, -1));
    if (code.endsWith("A")) this.row = Math.max(0, this.row - (count || 1));
    else this.lines[this.row] = count ? "" : this.lines[this.row]!.slice(0, this.column);
  }

  private print(text: string): void {
    const old = this.lines[this.row]!;
    // Colour codes take no columns, so the rest of a coloured line cannot be lined up.
    const rest = old.includes("\x1b") ? "" : old.slice(this.column + text.length);
    const line = old.slice(0, this.column) + text + rest;
    this.clipped ||= line.length > MAX_LINE_LENGTH;
    this.lines[this.row] = line.slice(0, MAX_LINE_LENGTH);
    this.column += text.length;
  }
}

/** Finished text, as a terminal would show it. */
export function consoleText(text: string): ConsoleText {
  const terminal = new Terminal();
  terminal.write(text);
  return terminal.text;
}
