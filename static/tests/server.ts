import { vi } from "vitest";
import type { CellView, WsServerPayloadMap } from "../src/protocol.generated";
import type { NotebookRoute } from "../src/router";
import { Notebook } from "../src/state/notebook";

/** A WebSocket that goes nowhere and records what is sent. */
class FakeSocket {
  static readonly OPEN = 1;
  readyState = 0;
  sent: { type: string; payload: object }[] = [];
  onopen?: () => void;
  onclose?: () => void;
  onmessage?: (event: { data: string }) => void;

  constructor(readonly url: string) {}

  send(text: string) {
    this.sent.push(JSON.parse(text));
  }

  close() {
    this.readyState = 3;
  }
}

/** The fields of a cell that the state reads. A source's hash is "#" and the source. */
export function cellView(id: string, source = `${id} = 1`): CellView {
  const output = { console_stdout: "", console_stderr: "", display_outputs: [], output_order: [] };
  const view = { id, source, source_hash: `#${source}`, language: "python", status: "idle" };
  return { ...view, ...output, defines: [], annotations: {} } as unknown as CellView;
}

/** Let pending promises settle, and move the clock on. */
export const advance = (ms = 0) => vi.advanceTimersByTimeAsync(ms);

/** A stand-in for the server behind `fetch` and `WebSocket`. Each test scripts its frames. */
export class FakeServer {
  readonly sockets: FakeSocket[] = [];
  /** Each REST request, as its method and path, and its body. */
  readonly requests: [string, unknown][] = [];
  /** The reply to a request: a body, or the status of a failure, where 0 means unreachable. */
  readonly replies: Record<string, object | number> = {};

  constructor(public cells: CellView[]) {
    const { sockets } = this;
    vi.stubGlobal(
      "WebSocket",
      class extends FakeSocket {
        constructor(url: string) {
          super(url);
          sockets.push(this);
        }
      },
    );
    vi.stubGlobal("fetch", async (url: string, { method, body }: RequestInit) => {
      const request = `${method} ${new URL(url).pathname.replace("/v1/notebooks", "")}`;
      this.requests.push([request, body && JSON.parse(body as string)]);
      const opened = request === "POST /open" ? { ...this.snapshot(), session_id: "s1" } : {};
      const reply = this.replies[request] ?? opened;
      if (reply === 0) throw new TypeError("unreachable");
      if (typeof reply === "object") return { ok: true, json: async () => reply };
      return { ok: false, status: reply, json: async () => ({ detail: `status ${reply}` }) };
    });
  }

  get socket(): FakeSocket {
    return this.sockets.at(-1)!;
  }

  snapshot() {
    const runs = { running_cell_ids: null, run_queue: { current: null, waiting: [] } };
    return { cells: this.cells, dag: { edges: [] }, variant_groups: [], ...runs };
  }

  emit<Type extends keyof WsServerPayloadMap>(
    type: Type,
    payload: { [Key in keyof WsServerPayloadMap[Type]]?: unknown } = {},
  ): void {
    this.socket.onmessage?.({ data: JSON.stringify({ type, payload }) });
  }

  sendSnapshot(cells = this.cells, settings: object = {}): void {
    this.cells = cells;
    this.emit("notebook_state", { ...this.snapshot(), ...settings });
  }

  /** Complete the newest socket's handshake, and answer its request for a snapshot. */
  accept(): void {
    this.socket.readyState = FakeSocket.OPEN;
    this.socket.onopen?.();
    this.takeFrames();
    this.sendSnapshot();
  }

  drop(): void {
    this.socket.close();
    this.socket.onclose?.();
  }

  /** The frames that the client has sent since the last call, without those for presence. */
  takeFrames(): [string, object][] {
    const frames = this.socket.sent.splice(0).filter(({ type }) => type !== "cell_focus");
    return frames.map(({ type, payload }) => [type, payload]);
  }
}

export const ROUTE: NotebookRoute = { page: "notebook", path: "/nb", session: null };

/** A live notebook, by default with the cells a, b and c. */
export async function openNotebook(views = [..."abc"].map((id) => cellView(id)), route = ROUTE) {
  const server = new FakeServer(views);
  const notebook = new Notebook(route);
  await advance();
  server.accept();
  server.requests.length = 0;
  return { server, notebook, cell: (id: string) => notebook.cells.get(id)! };
}
