/** Jupyter comms, carried by the page. */
import type { CommMessagePayload, CommSendPayload } from "../protocol.generated";
import { ask } from "./page";

/** A message in the shape that Jupyter's own clients give it. */
export interface KernelMessage {
  content: Record<string, unknown>;
  metadata: Record<string, unknown>;
  buffers: DataView[];
  parent_header: { msg_id?: string | null };
}

type Handler = (message: KernelMessage) => unknown;
type Buffers = (ArrayBuffer | ArrayBufferView)[];
type Callbacks = { iopub?: { status?: Handler } } | null;

const comms = new Map<string, Comm>();
const targets = new Map<string, (comm: Comm, opening: KernelMessage) => void>();
const statusHandlers = new Map<string, Handler>();

/** One comm. It has the methods of the classic notebook's, and `onMsg` from JupyterLab's. */
export class Comm {
  onMsg?: Handler;
  private onClose?: Handler;
  /** Messages wait here until whatever is to handle them is ready. */
  private held: CommMessagePayload[] | null = [];

  constructor(
    readonly target_name: string,
    readonly comm_id: string = newId(),
  ) {
    comms.set(comm_id, this);
  }

  on_msg(handler: Handler): void {
    this.onMsg = handler;
  }

  on_close(handler: Handler): void {
    this.onClose = handler;
  }

  open(data: unknown, callbacks?: Callbacks, metadata?: object, buffers?: Buffers): string {
    return this.post("comm_open", data, callbacks, metadata, buffers);
  }

  send(data: unknown, callbacks?: Callbacks, metadata?: object, buffers?: Buffers): string {
    // Panel calls this as JupyterLab's `send(data, metadata, buffers)`.
    if (Array.isArray(metadata)) return this.post("comm_msg", data, null, {}, metadata);
    return this.post("comm_msg", data, callbacks, metadata, buffers);
  }

  close(data?: unknown, callbacks?: Callbacks, metadata?: object, buffers?: Buffers): string {
    comms.delete(this.comm_id);
    return this.post("comm_close", data, callbacks, metadata, buffers);
  }

  release(): void {
    const held = this.held ?? [];
    this.held = null;
    for (const message of held) this.take(message);
  }

  take(message: CommMessagePayload): void {
    if (this.held) return void this.held.push(message);
    if (message.msg_type === "comm_msg") this.onMsg?.(decode(message));
    if (message.msg_type !== "comm_close") return;
    comms.delete(this.comm_id);
    this.onClose?.(decode(message));
  }

  private post(
    msg_type: CommSendPayload["msg_type"],
    data: unknown = {},
    callbacks?: Callbacks,
    metadata: object = {},
    buffers: Buffers = [],
  ): string {
    setTimeout(() => this.release()); // It may be waiting for the answer.
    const message_id = newId();
    if (callbacks?.iopub?.status) statusHandlers.set(message_id, callbacks.iopub.status);
    const { comm_id, target_name } = this;
    const content = { comm_id, data, ...(msg_type === "comm_open" && { target_name }) };
    // Models know their own JSON form, and cannot be posted as they are.
    const plain = JSON.parse(JSON.stringify({ content, metadata: metadata ?? {} }));
    void ask("send", { msg_type, ...plain, message_id, buffers: (buffers ?? []).map(toBase64) });
    return message_id;
  }
}

export function receive(message: CommMessagePayload): void {
  const { msg_type, content, reply_to } = message;
  const [id, target] = [String(content.comm_id), String(content.target_name)];
  if (msg_type === "status") {
    statusHandlers.get(reply_to!)?.(decode(message));
    statusHandlers.delete(reply_to!);
  } else if (msg_type !== "comm_open") {
    comms.get(id)?.take(message);
  } else if (target === "jupyter.widget") {
    dispatchEvent(new CustomEvent(NEW_MODEL, { detail: id }));
  } else if (!comms.has(id)) {
    const comm = new Comm(target, id);
    targets.get(target)?.(comm, decode(message));
    setTimeout(() => comm.release());
  }
}

/** A window event: the kernel has made a model that concerns this frame. Its detail is the id. */
export const NEW_MODEL = "strata-new-model";

export function registerCommTarget(name: string, onOpen: (comm: Comm) => void): void {
  targets.set(name, onOpen);
  void ask("listenToTarget", name).then((messages) => messages.forEach(receive));
}

/** The classic notebook's `kernel.comm_manager`. */
export const commManager = {
  register_target: registerCommTarget,
  new_comm(target: string, data: unknown, callbacks?: Callbacks, metadata?: object, id?: string) {
    const comm = new Comm(target, id);
    comm.open(data, callbacks, metadata);
    return comm;
  },
};

export function fromBase64(text: string): DataView {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  return new DataView(bytes.buffer);
}

function toBase64(buffer: Buffers[number]): string {
  const bytes = ArrayBuffer.isView(buffer)
    ? new Uint8Array(buffer.buffer, buffer.byteOffset, buffer.byteLength)
    : new Uint8Array(buffer);
  let binary = "";
  for (let start = 0; start < bytes.length; start += 8192) {
    binary += String.fromCharCode(...bytes.subarray(start, start + 8192));
  }
  return btoa(binary);
}

function decode({ content, metadata, buffers, reply_to }: CommMessagePayload): KernelMessage {
  return {
    content,
    metadata,
    buffers: buffers.map(fromBase64),
    parent_header: { msg_id: reply_to },
  };
}

function newId(): string {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}
