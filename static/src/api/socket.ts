import { batch } from "@preact/signals";
import type { ServerFrame, WsClientPayloadMap, WsServerPayloadMap } from "../protocol.generated";
import { apiUrl } from "./http";

export type FrameHandlers = {
  [Type in keyof WsServerPayloadMap]?: (payload: WsServerPayloadMap[Type]) => void;
};

/** A WebSocket that carries typed frames. Its listeners stay registered across reconnects. */
export class Socket {
  private current: WebSocket | null = null;
  private readonly listeners = new Set<FrameHandlers>();

  connect(sessionId: string, role: string | null, onOpen: () => void, onDrop: () => void): void {
    this.close();
    const url = apiUrl(`/ws/${sessionId}`, { role });
    this.current = Object.assign(new WebSocket(url.replace(/^http/, "ws")), {
      onopen: onOpen,
      onclose: onDrop,
      onmessage: (event: MessageEvent<string>) => this.dispatch(JSON.parse(event.data)),
    });
  }

  close(): void {
    if (!this.current) return;
    this.current.onopen = this.current.onclose = this.current.onmessage = null;
    this.current.close();
    this.current = null;
  }

  /** Returns false when there is no connection. Nothing is queued. */
  send<Type extends keyof WsClientPayloadMap>(
    type: Type,
    payload: WsClientPayloadMap[Type],
  ): boolean {
    if (this.current?.readyState !== WebSocket.OPEN) return false;
    this.current.send(JSON.stringify({ type, payload }));
    return true;
  }

  /** Returns the function that stops listening. */
  listen(handlers: FrameHandlers): () => void {
    this.listeners.add(handlers);
    return () => void this.listeners.delete(handlers);
  }

  private dispatch({ type, payload }: ServerFrame): void {
    batch(() => this.listeners.forEach((handlers) => handlers[type]?.(payload as never)));
  }
}
