import { signal } from "@preact/signals";
import type { Socket } from "../api/socket";
import type { InspectResultPayload } from "../protocol.generated";
import type { Connection } from "./connection";

export type InspectAt = InspectResultPayload["at"];

const MAX_ANSWERS = 200;

/** One REPL on the server, and its log in this tab. */
export class Repl {
  readonly answers = signal<InspectResultPayload[]>([]);
  /** How many expressions have no answer yet. */
  readonly pending = signal(0);
  /** The debugger's call stack and chosen frame. */
  readonly stack = signal<InspectResultPayload | null>(null);
  readonly history: string[] = [];

  constructor(
    private readonly socket: Socket,
    private readonly target: { cell_id: string; at: InspectAt },
  ) {}

  /** Opening takes a kernel, so only the debugger does it before the first expression. */
  open(frame?: number): void {
    this.socket.send("inspect_open", { ...this.target, frame });
  }

  /** Returns false when there is no connection. */
  evaluate(expr: string): boolean {
    const frame = this.stack.peek()?.frame ?? undefined;
    this.open(frame); // Tabs share a REPL, and another may have closed it.
    if (!this.socket.send("inspect_eval", { ...this.target, frame, expr })) return false;
    this.history.push(expr);
    this.pending.value++;
    return true;
  }

  /** Empty the log and free the kernel. Closing the debugger would end its frames for good. */
  clear(): void {
    this.answers.value = [];
    if (this.target.at !== "frames") this.socket.send("inspect_close", this.target);
  }

  receive(answer: InspectResultPayload): void {
    if (answer.action === "open") this.stack.value = answer.frames ? answer : null;
    if (answer.action === "eval") this.pending.value = Math.max(0, this.pending.peek() - 1);
    else if (answer.ok) return;
    this.answers.value = [...this.answers.peek(), answer].slice(-MAX_ANSWERS);
  }
}

/** The REPLs that this tab has used. They go on while another cell or panel is shown. */
export class Repls {
  private readonly all = new Map<string, Repl>();

  constructor(private readonly connection: Connection) {
    const stopWaiting = () => this.all.forEach((repl) => (repl.pending.value = 0));
    connection.socket.listen({
      inspect_result: (answer) => this.of(answer.cell_id, answer.at).receive(answer),
      error: stopWaiting,
    });
    connection.live.subscribe(stopWaiting);
  }

  of(cell_id: string, at: InspectAt): Repl {
    const key = `${at} ${cell_id}`;
    if (!this.all.has(key)) this.all.set(key, new Repl(this.connection.socket, { cell_id, at }));
    return this.all.get(key)!;
  }
}
