import type { EditorState } from "@codemirror/state";
import type { WsClientPayloadMap, WsServerPayloadMap } from "../protocol.generated";
import type { Cell } from "../state/cell";
import { toCodePoints } from "../state/codePoints";
import type { Notebook } from "../state/notebook";

type Question = "complete" | "signature" | "hover" | "definition" | "lint";
type Answer<Name extends Question> = Promise<WsServerPayloadMap[`${Name}_reply`] | null>;

let nextRequestId = 0;

/** The server's answer to a question, or null when none comes in time. */
export function ask<Name extends Question>(
  { socket }: Notebook,
  name: Name,
  fields: Omit<WsClientPayloadMap[`${Name}_request`], "request_id">,
  timeoutMs: number,
): Answer<Name> {
  const request_id = nextRequestId++;
  if (!socket.send(`${name}_request`, { ...fields, request_id } as never)) {
    return Promise.resolve(null);
  }
  return new Promise((resolve) => {
    const finish = (reply: { request_id: unknown } | null) => {
      if (reply && reply.request_id !== request_id) return;
      stop();
      resolve(reply as never);
    };
    const stop = socket.listen({ [`${name}_reply`]: finish });
    setTimeout(finish, timeoutMs, null);
  });
}

/** The fields of a question about the code at `position`. */
export function codeAt(cell: Cell, state: EditorState, position: number) {
  const code = state.doc.toString();
  return { cell_id: cell.id, code, cursor_pos: toCodePoints(code, position) };
}
