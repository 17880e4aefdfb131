import { effect, signal, untracked, type Signal } from "@preact/signals";
import type { CommMessagePayload, CommSendPayload } from "../protocol.generated";
import type { Connection } from "../state/connection";
import { decodeBuffers, encodeBuffers, type BufferPath } from "./buffers";

/** A widget's traits. Their names and types are its class's business. */
// eslint-disable-next-line @typescript-eslint/no-explicit-any
export type Traits = Record<string, any>;

interface Message {
  method?: string;
  state?: Traits;
  states?: Record<string, { state: Traits }>;
  buffer_paths?: BufferPath[];
}

type Send = (type: CommSendPayload["msg_type"], content: Traits, buffers?: string[]) => void;

const ECHO_PATIENCE_MS = 1000;
const STATES_PATIENCE_MS = 3000;

/** One ipywidgets model, kept in step with the kernel over its comm. */
export class WidgetModel {
  readonly traits: Signal<Traits>;
  private unsent: Traits = {};
  private unechoed: Traits | null = null;
  private timer = 0;

  constructor(
    readonly id: string,
    traits: Traits,
    private readonly send: Send,
  ) {
    this.traits = signal(traits);
  }

  /** A change made here. One is in flight at a time, so a drag cannot swamp a slow callback. */
  set(changes: Traits): void {
    this.apply(changes);
    Object.assign(this.unsent, changes);
    if (!this.unechoed) this.sendChanges();
  }

  emit(content: Traits): void {
    this.send("comm_msg", { comm_id: this.id, data: { method: "custom", content } });
  }

  apply(changes: Traits): void {
    this.traits.value = { ...this.traits.peek(), ...changes };
  }

  /** The kernel repeats each client's changes to all. Our own may be out of date by now. */
  echo(changes: Traits): void {
    if (this.unechoed) this.sendChanges();
    else this.apply(changes);
  }

  private sendChanges(): void {
    clearTimeout(this.timer);
    this.unechoed = Object.keys(this.unsent).length ? this.unsent : null;
    this.unsent = {};
    if (!this.unechoed) return;
    const { state, buffer_paths, buffers } = encodeBuffers(this.unechoed);
    const data = { method: "update", state, buffer_paths };
    this.send("comm_msg", { comm_id: this.id, data }, buffers);
    this.timer = window.setTimeout(() => this.sendChanges(), ECHO_PATIENCE_MS);
  }
}

/** Every widget of the session's kernel, by comm id. */
export class WidgetModels {
  private readonly slots = new Map<string, Signal<WidgetModel | null>>();
  private readonly links = new Map<string, () => void>();
  /** Models that the kernel closed, as tqdm does with a finished bar. */
  readonly closed = new Set<string>();
  private readonly wanted = signal(false);
  private silence = 0;

  constructor(
    private readonly connection: Connection,
    private readonly readOnly: boolean,
  ) {
    connection.socket.listen({
      comm_message: (message) => this.receive(message),
      run_finished: ({ success }) => success || this.checkKernel(),
    });
  }

  /** Takes an id or a trait's `IPY_MODEL_` reference. The caller redraws when the model comes. */
  get(reference: string | null | undefined): WidgetModel | null {
    return reference ? this.slot(reference.replace(/^IPY_MODEL_/, "")).value : null;
  }

  /** A page that was not there when a widget was made has to ask the kernel for it. */
  recover(): void {
    this.wanted.value = true;
  }

  keepInStep(): () => void {
    const stops = [
      // A new session has a new kernel.
      this.connection.sessionId.subscribe(() => this.keepOnly({})),
      effect(() => {
        if (this.wanted.value && this.connection.live.value) this.requestStates();
      }),
    ];
    return () => [...stops, ...this.links.values()].forEach((stop) => stop());
  }

  private readonly send: Send = (msg_type, content, buffers = []) => {
    if (this.readOnly) return;
    const metadata = msg_type === "comm_open" ? { version: "1.0.0" } : {};
    this.connection.socket.send("comm_send", { msg_type, content, metadata, buffers });
  };

  private requestStates(): void {
    const comm_id = crypto.getRandomValues(new Uint32Array(4)).join("-");
    this.send("comm_open", { comm_id, target_name: "jupyter.widget.control", data: {} });
    this.send("comm_msg", { comm_id, data: { method: "request_states" } });
    this.send("comm_close", { comm_id });
  }

  /** A run that failed or was stopped may have cost the kernel, and then nothing answers. */
  private checkKernel(): void {
    if (this.readOnly || ![...this.slots.values()].some((slot) => slot.peek())) return;
    this.requestStates();
    clearTimeout(this.silence);
    this.silence = window.setTimeout(() => this.keepOnly({}), STATES_PATIENCE_MS);
  }

  private keepOnly(states: NonNullable<Message["states"]>): void {
    clearTimeout(this.silence);
    for (const [id, slot] of this.slots) if (!(id in states)) slot.value = null;
    for (const [id, { state }] of Object.entries(states)) this.open(id, state);
  }

  private slot(id: string): Signal<WidgetModel | null> {
    if (!this.slots.has(id)) this.slots.set(id, signal(null));
    return this.slots.get(id)!;
  }

  private receive({ msg_type, content, buffers }: CommMessagePayload): void {
    const id = String(content.comm_id);
    const { method, state = {}, states, buffer_paths = [] } = (content.data ?? {}) as Message;
    decodeBuffers(states ?? state, buffer_paths, buffers);
    if (msg_type === "comm_close") this.close(id);
    else if (content.target_name === "jupyter.widget") this.open(id, state);
    else if (method === "update") this.slots.get(id)?.peek()?.apply(state);
    else if (method === "echo_update") this.slots.get(id)?.peek()?.echo(state);
    else if (method === "update_states") this.keepOnly(states ?? {});
  }

  private open(id: string, traits: Traits): void {
    const slot = this.slot(id);
    if (slot.peek()) return slot.peek()!.apply(traits);
    slot.value = new WidgetModel(id, traits, this.send);
    if (!/^(Directional)?LinkModel$/.test(traits._model_name)) return;
    const stops = [this.mirror(traits.source, traits.target)];
    if (traits._model_name === "LinkModel") stops.push(this.mirror(traits.target, traits.source));
    this.links.set(id, () => stops.forEach((stop) => stop()));
  }

  private close(id: string): void {
    const slot = this.slots.get(id);
    if (!slot) return;
    this.closed.add(id);
    this.links.get(id)?.();
    slot.value = null;
  }

  /** `jslink` is the front end's job. */
  private mirror([from, fromTrait]: [string, string], [to, toTrait]: [string, string]) {
    let last: unknown;
    return effect(() => {
      const value = this.get(from)?.traits.value[fromTrait];
      const target = this.get(to);
      if (!target || value === last) return;
      last = value;
      if (target.traits.peek()[toTrait] !== value)
        untracked(() => target.set({ [toTrait]: value }));
    });
  }
}
