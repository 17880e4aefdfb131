import { effect, signal, untracked, type Signal } from "@preact/signals";
import type { CommMessagePayload, CommSendPayload } from "../protocol.generated";
import type { Connection } from "../state/connection";

/** A widget's traits. Their names and types depend on its class. */
// eslint-disable-next-line @typescript-eslint/no-explicit-any
export type Traits = Record<string, any>;

/** The `data` of a comm message in the widget protocol. */
interface CommData {
  method?: string;
  state?: Traits;
  states?: Record<string, { state: Traits }>;
  buffer_paths?: BufferPath[];
}

type SendComm = (type: CommSendPayload["msg_type"], content: Traits, buffers?: string[]) => void;

const ECHO_TIMEOUT_MS = 1000;
const STATES_TIMEOUT_MS = 3000;

/** One ipywidgets model, synchronised with the kernel over its comm. */
export class WidgetModel {
  readonly traits: Signal<Traits>;
  private unsent: Traits = {};
  private inFlight: Traits | null = null;
  private timer = 0;

  constructor(
    readonly id: string,
    traits: Traits,
    private readonly send: SendComm,
  ) {
    this.traits = signal(traits);
  }

  /**
   * Apply a change made in this tab, and send it. One is in flight at a time, so that a
   * drag cannot swamp a slow callback.
   */
  set(changes: Traits): void {
    this.apply(changes);
    Object.assign(this.unsent, changes);
    if (!this.inFlight) this.sendChanges();
  }

  emit(content: Traits): void {
    this.send("comm_msg", { comm_id: this.id, data: { method: "custom", content } });
  }

  apply(changes: Traits): void {
    this.traits.value = { ...this.traits.peek(), ...changes };
  }

  /** The kernel echoes every client's changes. An echo of ours may be outdated, so it is skipped. */
  onEcho(changes: Traits): void {
    if (this.inFlight) this.sendChanges();
    else this.apply(changes);
  }

  private sendChanges(): void {
    clearTimeout(this.timer);
    this.inFlight = Object.keys(this.unsent).length ? this.unsent : null;
    this.unsent = {};
    if (!this.inFlight) return;
    const { state, buffer_paths, buffers } = encodeBuffers(this.inFlight);
    const data = { method: "update", state, buffer_paths };
    this.send("comm_msg", { comm_id: this.id, data }, buffers);
    this.timer = window.setTimeout(() => this.sendChanges(), ECHO_TIMEOUT_MS);
  }
}

/** The registry of the kernel's widget models, by comm id. */
export class WidgetManager {
  private readonly slots = new Map<string, Signal<WidgetModel | null>>();
  private readonly links = new Map<string, () => void>();
  /** Models that the kernel closed, as tqdm does with a finished bar. */
  readonly closed = new Set<string>();
  private readonly needsStates = signal(false);
  private statesTimer = 0;

  constructor(
    private readonly connection: Connection,
    private readonly readOnly: boolean,
  ) {
    connection.socket.listen({
      comm_message: (message) => this.receive(message),
      run_finished: ({ success }) => {
        if (!success) this.checkKernel();
      },
    });
  }

  /** Takes an id or a trait's `IPY_MODEL_` reference. The caller redraws when the model comes. */
  get(reference: string | null | undefined): WidgetModel | null {
    return reference ? this.slot(reference.replace(/^IPY_MODEL_/, "")).value : null;
  }

  /** Ask the kernel for its widgets, now and on each reconnect: some were made before this page. */
  fetchMissing(): void {
    this.needsStates.value = true;
  }

  /** Follow the connection. Returns a stop function. */
  start(): () => void {
    const stops = [
      // A new session has a new kernel.
      this.connection.sessionId.subscribe(() => this.replaceAll({})),
      effect(() => {
        if (this.needsStates.value && this.connection.live.value) this.requestStates();
      }),
    ];
    return () => [...stops, ...this.links.values()].forEach((stop) => stop());
  }

  private readonly send: SendComm = (msg_type, content, buffers = []) => {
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

  /** A failed or stopped run may have ended the kernel. If it does not reply, drop every model. */
  private checkKernel(): void {
    if (this.readOnly || ![...this.slots.values()].some((slot) => slot.peek())) return;
    this.requestStates();
    clearTimeout(this.statesTimer);
    this.statesTimer = window.setTimeout(() => this.replaceAll({}), STATES_TIMEOUT_MS);
  }

  private replaceAll(states: NonNullable<CommData["states"]>): void {
    clearTimeout(this.statesTimer);
    for (const [id, slot] of this.slots) if (!(id in states)) slot.value = null;
    for (const [id, { state }] of Object.entries(states)) this.open(id, state);
  }

  private slot(id: string): Signal<WidgetModel | null> {
    if (!this.slots.has(id)) this.slots.set(id, signal(null));
    return this.slots.get(id)!;
  }

  private receive({ msg_type, content, buffers }: CommMessagePayload): void {
    const id = String(content.comm_id);
    const { method, state = {}, states, buffer_paths = [] } = (content.data ?? {}) as CommData;
    decodeBuffers(states ?? state, buffer_paths, buffers);
    if (msg_type === "comm_close") this.close(id);
    else if (content.target_name === "jupyter.widget") this.open(id, state);
    else if (method === "update") this.slots.get(id)?.peek()?.apply(state);
    else if (method === "echo_update") this.slots.get(id)?.peek()?.onEcho(state);
    else if (method === "update_states") this.replaceAll(states ?? {});
  }

  private open(id: string, traits: Traits): void {
    const slot = this.slot(id);
    if (slot.peek()) return slot.peek()!.apply(traits);
    slot.value = new WidgetModel(id, traits, this.send);
    if (!/^(Directional)?LinkModel$/.test(traits._model_name)) return;
    const stops = [this.linkTraits(traits.source, traits.target)];
    if (traits._model_name === "LinkModel")
      stops.push(this.linkTraits(traits.target, traits.source));
    this.links.set(id, () => stops.forEach((stop) => stop()));
  }

  private close(id: string): void {
    const slot = this.slots.get(id);
    if (!slot) return;
    this.closed.add(id);
    this.links.get(id)?.();
    slot.value = null;
  }

  /** Copy one model's trait to another's as it changes. `jslink` leaves this to the front end. */
  private linkTraits([from, fromTrait]: [string, string], [to, toTrait]: [string, string]) {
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

/** The keys that lead to a binary value, which the widget protocol sends beside the JSON. */
type BufferPath = (string | number)[];

export function toBase64(bytes: Uint8Array): string {
  return btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
}

/** Puts each buffer back in its place in `state`. */
function decodeBuffers(state: Traits, paths: BufferPath[], buffers: string[]): void {
  paths.forEach((path, index) => {
    // Own keys only: a path from the kernel must not reach a prototype.
    const holder = path
      .slice(0, -1)
      .reduce<Traits>((node, key) => (Object.hasOwn(node, key) ? node[key] : {}), state);
    holder[path.at(-1)!] = Uint8Array.from(atob(buffers[index] ?? ""), (c) => c.charCodeAt(0));
  });
}

/** Takes the binary values out of `traits`, to be sent beside the JSON. */
function encodeBuffers(traits: Traits) {
  const buffer_paths: BufferPath[] = [];
  const buffers: string[] = [];
  function strip(value: unknown, path: BufferPath): unknown {
    if (value instanceof Uint8Array) {
      buffer_paths.push(path);
      buffers.push(toBase64(value));
      return null;
    }
    if (Array.isArray(value)) return value.map((item, index) => strip(item, [...path, index]));
    if (value === null || typeof value !== "object") return value;
    return Object.fromEntries(
      Object.entries(value).map(([key, item]) => [key, strip(item, [...path, key])]),
    );
  }
  return { state: strip(traits, []), buffer_paths, buffers };
}
