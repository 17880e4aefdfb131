import type { EditorState } from "@codemirror/state";
import { computed, signal, type ReadonlySignal, type Signal } from "@preact/signals";
import { dequal } from "dequal";
import { author } from "../preferences";
import type { CellLint, CellView, InputRequestPayload } from "../protocol.generated";
import { WHOLE_TABLE, type TableView } from "../table/view";
import type { Connection } from "./connection";
import { Draft } from "./draft";
import { headingsIn } from "./headings";
import { importedNames } from "./imports";
import { CellOutput } from "./output";
import type { InspectAt } from "./repls";
import { testsDraft, testsVersion } from "./testsDraft";

/** Where to put the keyboard focus: on the cell itself, or at a position in its editor. */
export type FocusTarget =
  | "cell"
  | "editor"
  | "start"
  | "end"
  | { line: number }
  | { from: number; to: number; quietly?: true };

/** How far a loop or a sweep of variants has got. */
export interface Progress {
  label: string;
  done: number;
  total: number;
}

/** Names that IPython binds by itself: the last value, and the status of a `!` line. */
const IMPLICIT_NAMES = ["_", "_exit_code"];
const LABEL_LENGTH = 29;

/** A line of code, cut to a label's length: between words if it has several, with an ellipsis. */
function shorten(line: string): string {
  if (line.length <= LABEL_LENGTH) return line;
  const words = line.slice(0, LABEL_LENGTH + 1).replace(/[\p{L}\p{N}_]*$/u, "");
  return `${words.slice(0, LABEL_LENGTH).trimEnd() || line.slice(0, LABEL_LENGTH)}…`;
}

/** One cell: the server's view of it, its draft and output, and its display state in this tab. */
export class Cell {
  readonly id: string;
  readonly view: Signal<CellView>;
  readonly draft: Draft;
  /** The cell's tests. */
  readonly tests: Draft;
  readonly output = new CellOutput();

  readonly status = computed(() => this.view.value.status);
  readonly language = computed(() => this.view.value.language);
  readonly selected = computed(() => this.selection.value === this);
  /** It differs after each run, and when another stored result is shown. */
  readonly lastRun = computed(() => {
    const { status, duration_ms, artifact_uri } = this.view.value;
    return `${status} ${duration_ms} ${artifact_uri}`;
  });
  /** The names that the cell defines, without imports, which say little about it. */
  readonly names = computed(() => {
    const hidden = [...IMPLICIT_NAMES, ...importedNames(this.draft.base.value.source)];
    return this.view.value.defines.filter((name) => !hidden.includes(name));
  });
  /** A short title: the cell's `@name`, else the names it defines, else the start of its code. */
  readonly label = computed(() => {
    const names = this.names.value;
    const defined = names.slice(0, 3).join(", ") + (names.length > 3 ? ", …" : "");
    const code = /^[^#\s].*/m.exec(this.draft.base.value.source)?.[0].trimEnd();
    return this.view.value.annotations.name ?? (defined || shorten(code ?? "empty cell"));
  });

  readonly headings = computed(() =>
    this.language.value === "markdown" ? headingsIn(this.draft.text.value) : [],
  );
  /** That of its highest heading, or Infinity. */
  readonly level = computed(() => Math.min(...this.headings.value.map(({ level }) => level)));
  /** Whether it has code that a run of the notebook would run. */
  readonly isDue = computed(
    () =>
      this.status.value !== "ready" &&
      this.draft.base.value.source.trim() !== "" &&
      !this.view.value.annotation_diagnostics.some(({ code }) => code === "skip_execution"),
  );

  readonly lint = signal<CellLint | null>(null);
  readonly breakpoints = signal<number[]>([]);

  readonly progress = signal<Progress | null>(null);
  /** A prompt cell's reply while it is arriving. */
  readonly streamed = signal<{ text: string; notice: string | null } | null>(null);
  readonly inputRequest = signal<(InputRequestPayload & { answered?: boolean }) | null>(null);
  readonly testsRunning = signal(false);
  startedAt = Date.now();

  /** Set to move the focus here. The component that moves it resets this to null. */
  readonly focusRequest = signal<FocusTarget | null>(null);
  readonly editingProse = signal(false);
  readonly outputHidden = signal(false);
  readonly inspectAt = signal<InspectAt>("inputs");
  readonly testsOpen = signal(false);
  /** Undo history and the cursor, kept while the editor is off screen. */
  readonly savedEditor: { state?: EditorState } = {};
  private readonly tableViews: Signal<TableView>[] = [];

  constructor(
    view: CellView,
    connection: Connection,
    private readonly selection: ReadonlySignal<Cell | null>,
  ) {
    this.id = view.id;
    this.view = signal(view);
    this.draft = new Draft(
      { source: view.source, hash: view.source_hash },
      (source, base_hash, force) =>
        connection.live.peek() &&
        this.status.peek() !== "running" &&
        connection.socket.send("cell_source_update", {
          cell_id: this.id,
          source,
          base_hash,
          force,
          author: author.peek() || null,
        }),
    );
    this.tests = testsDraft(view.test_source, connection, `${this.path}/tests`);
    this.showResultOf(view);
  }

  /** Every text of the cell that can be typed in. */
  get drafts(): Draft[] {
    return [this.draft, this.tests];
  }

  /** This cell's REST path, below its session. */
  get path(): string {
    return `/cells/${encodeURIComponent(this.id)}`;
  }

  /** The sort and filters of the table in one of its displays, which outlast a rerun. */
  tableView(display: number): Signal<TableView> {
    return (this.tableViews[display] ??= signal(WHOLE_TABLE));
  }

  replace(view: CellView): void {
    if (!dequal(view, this.view.peek())) this.view.value = view;
    this.draft.receive({ source: view.source, hash: view.source_hash });
    this.tests.receive(testsVersion(view.test_source));
    this.showResultOf(view);
    if (view.status !== "running") this.endRun();
  }

  patch(changes: Partial<CellView>): void {
    const view = this.view.peek();
    const names = Object.keys(changes) as (keyof CellView)[];
    if (names.some((name) => !dequal(changes[name], view[name]))) {
      this.view.value = { ...view, ...changes };
    }
  }

  beginRun(): void {
    this.startedAt = Date.now();
    this.inspectAt.value = "inputs";
    this.output.begin();
    this.patch({ error: null, traceback: null, suggest_install: null, saved_outputs: undefined });
  }

  endRun(): void {
    this.progress.value = this.streamed.value = this.inputRequest.value = null;
    if (this.output.superseded.peek()) this.output.publish();
  }

  private showResultOf(view: CellView): void {
    if (view.running_ms) this.startedAt = Date.now() - view.running_ms;
    this.output.replace({
      stdout: view.console_stdout,
      stderr: view.console_stderr,
      displays: view.displays_before_failure ?? view.display_outputs,
      order: view.output_order,
    });
  }
}
