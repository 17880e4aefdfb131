import type { Opened } from "../protocol.generated";
import { api } from "./http";

const begun = new Map<string, Promise<Opened>>();

export function openNotebook(path: string): Promise<Opened> {
  const reply = begun.get(path) ?? api.post<Opened>("/open", { path });
  begun.delete(path);
  return reply;
}

/** Start on a request that `openNotebook` is about to make. It deals with any failure. */
export function openAhead(path: string): void {
  const reply = openNotebook(path);
  reply.catch(() => {});
  begun.set(path, reply);
}
