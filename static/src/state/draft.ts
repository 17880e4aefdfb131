import { batch, computed, signal, type Signal } from "@preact/signals";
import type { ErrorPayload } from "../protocol.generated";

export interface Version {
  source: string;
  hash: string;
}

/** Why typing cannot be saved until the user or someone else acts. */
export type Obstacle =
  | { kind: "conflict"; theirs: Version }
  | { kind: "locked"; by: string }
  | { kind: "refused"; message: string };

/** Sends an edit, or answers false when none can be sent now. */
type Send = (source: string, baseHash: string, force: boolean) => boolean;

const TYPING_PAUSE_MS = 300;
const RETRY_MS = 2000;

/**
 * One cell's text in this tab, against what the server has. One edit is in flight at a time, and
 * each names the version it was based on, so that neither side's typing is overwritten unseen.
 */
export class Draft {
  readonly text: Signal<string>;
  readonly base: Signal<Version>;
  readonly obstacle = signal<Obstacle | null>(null);
  private readonly inFlight = signal<string | null>(null);
  readonly dirty = computed(
    () => this.text.value !== this.base.value.source || this.inFlight.value !== null,
  );
  private timer = 0;
  /** What was last sent. It may have arrived even though no answer did. */
  private sent: string | null = null;
  private forcing = false;

  constructor(
    version: Version,
    private readonly send: Send,
  ) {
    this.text = signal(version.source);
    this.base = signal(version);
  }

  edit(text: string): void {
    this.text.value = text.replace(/^\uFEFF/, ""); // The server would drop a pasted BOM.
    this.saveAfter(TYPING_PAUSE_MS);
  }

  /** With `force`, the edit takes the cell over from whoever holds its lock. */
  save(force = false): void {
    clearTimeout(this.timer);
    this.forcing ||= force;
    if (this.inFlight.peek() !== null || this.obstacle.peek()?.kind === "conflict") return;
    const [text, base] = [this.text.peek(), this.base.peek()];
    if (text === base.source) this.obstacle.value = null;
    else if (this.send(text, base.hash, this.forcing)) this.inFlight.value = this.sent = text;
    else return;
    this.forcing = false;
  }

  /** The server has a new hash and no text for us: the edit in flight, if any, is saved. */
  acknowledge(hash: string): boolean {
    const source = this.inFlight.peek();
    if (source !== null) this.receive({ source, hash });
    return source !== null;
  }

  /** The server says that this is the cell's text now. */
  receive(version: Version): void {
    const { source } = version;
    const unchanged = version.hash === this.base.peek().hash;
    if (unchanged && this.obstacle.peek()?.kind !== "conflict") return;
    batch(() => {
      const known = [this.text.peek(), this.sent, this.base.peek().source];
      const conflicts = this.dirty.peek() && !known.includes(source);
      if (!this.dirty.peek()) this.text.value = source;
      if (!conflicts) this.base.value = version;
      this.obstacle.value = conflicts ? { kind: "conflict", theirs: version } : null;
      this.inFlight.value = this.sent = null;
    });
    if (this.dirty.peek()) this.saveAfter(TYPING_PAUSE_MS);
  }

  /** Answers false when the error cannot be about an edit of ours. */
  refuse({ code, error, held_by, source, source_hash }: ErrorPayload): boolean {
    if (code === "cell_conflict") {
      this.inFlight.value = null;
      this.receive({ source: source ?? "", hash: source_hash ?? "" });
      return true;
    }
    if (this.inFlight.peek() === null) return false;
    this.inFlight.value = null;
    if (code === "cell_locked") this.obstacle.value = { kind: "locked", by: held_by ?? "Someone" };
    else if (code !== "cell_busy") this.obstacle.value = { kind: "refused", message: error };
    // These pass with time.
    if (code && code !== "insufficient_scope") this.saveAfter(this.forcing ? 0 : RETRY_MS);
    return true;
  }

  /** After a snapshot from a new connection, an edit still in flight never arrived. */
  resume(): void {
    this.inFlight.value = null;
    this.save();
  }

  /** End a conflict with `text` as the cell's source. */
  resolve(text: string): void {
    const obstacle = this.obstacle.peek();
    if (obstacle?.kind !== "conflict") return;
    batch(() => {
      this.base.value = obstacle.theirs;
      this.text.value = text;
      this.obstacle.value = null;
    });
    this.save(true);
  }

  /** Take up typing that an earlier page load could not send. */
  restore(text: string, base: Version): void {
    const current = this.base.peek();
    this.base.value = base;
    this.text.value = text;
    this.receive(current);
  }

  discard(): void {
    clearTimeout(this.timer);
  }

  private saveAfter(ms: number): void {
    clearTimeout(this.timer);
    this.timer = window.setTimeout(() => this.save(), ms);
  }
}
