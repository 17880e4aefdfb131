/** The frame's end of `sandbox/bridge.ts`. */
import type { FrameSettings, PageServices, ToFrame, ToPage } from "../sandbox/messages";

const waiting = new Map<number, (reply: ToFrame & { type: "reply" }) => void>();
const page = parent; // An output may declare a global with that name.
let calls = 0;

export const settings: FrameSettings = { colorScheme: "light", base: null, hidesCode: false };

export function ask<Name extends keyof PageServices>(
  name: Name,
  ...args: Parameters<PageServices[Name]>
): Promise<Awaited<ReturnType<PageServices[Name]>>> {
  return new Promise((resolve, reject) => {
    const id = calls++;
    waiting.set(id, ({ value, error }) =>
      error === undefined ? resolve(value as never) : reject(new Error(error)),
    );
    page.postMessage({ type: "call", id, name, args } satisfies ToPage, "*");
  });
}

export function connect(onMessage: (message: Exclude<ToFrame, { type: "reply" }>) => void): void {
  addEventListener("message", (event: MessageEvent<ToFrame>) => {
    if (event.source !== page) return;
    event.stopImmediatePropagation();
    if (event.data.type !== "reply") return onMessage(event.data);
    waiting.get(event.data.id)?.(event.data);
    waiting.delete(event.data.id);
  });
  page.postMessage({ type: "ready" } satisfies ToPage, "*");
}
