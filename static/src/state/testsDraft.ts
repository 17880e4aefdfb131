import type { Connection } from "./connection";
import { Draft, type Version } from "./draft";

/** Longer than for a source, since each save of tests sends every client a snapshot. */
const TYPING_PAUSE_MS = 1000;

/** The server sends no hash of tests, so the text stands in. It saves blank tests as none. */
export function testsVersion(source = ""): Version {
  return { source, hash: source.trim() && source };
}

/** The draft of a cell's tests, which are saved over REST. */
export function testsDraft(saved: string, connection: Connection, path: string): Draft {
  function send(source: string): boolean {
    if (!connection.live.peek()) return false;
    connection.rest.put(path, { source }).then(
      () => draft.confirm(testsVersion(source)),
      ({ message }: Error) => draft.handleError({ error: message }),
    );
    return true;
  }
  const draft = new Draft(testsVersion(saved), send, TYPING_PAUSE_MS);
  return draft;
}
