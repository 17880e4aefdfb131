import { fetchOk } from "../api/http";
import type { CommSendPayload } from "../protocol.generated";
import type { Notebook } from "../state/notebook";
import { waitFor } from "../state/waitFor";
import { toast } from "../ui/toasts";
import type { CommListener, CommState, KernelLink, OutputHost } from "./host";

// The server takes frames of up to 16 MiB, and base64 adds a third.
const MAX_BUFFER_CHARACTERS = 15 * 2 ** 20;
const NOT_LIVE: CommState = { models: {}, messages: [] };

/** The `OutputHost` of an open notebook. */
export function serverHost(notebook: Notebook): OutputHost {
  const { rest, connection, cells } = notebook;
  const assets = new Map<string, Promise<Blob | null>>();
  let base: Promise<string> | null = null;
  connection.sessionId.subscribe(() => {
    base = null;
    assets.clear();
  });
  // The address of files ends with a sign-in, which also drops the socket.
  connection.live.subscribe(() => void (base = null));
  notebook.socket.listen({ environment_job_finished: () => assets.clear() });

  function fetchAsset(name: string): Promise<Blob | null> {
    const isOwn = /^prebuilt\/[\w-]+(\.\w+)+$/.test(name);
    const url = isOwn ? `assets/${name}` : rest.url("/asset", { name });
    const missing = () => (assets.delete(name), null);
    return fetchOk(url).then((reply) => reply.blob(), missing);
  }

  return {
    frame: { src: "assets/frame.html" },
    hidesCode: notebook.isApp,
    asset(name) {
      if (!assets.has(name)) assets.set(name, fetchAsset(name));
      return assets.get(name)!;
    },
    displaysThrough(cellId) {
      const all = cells.active.peek();
      const above = all.slice(0, all.findIndex(({ id }) => id === cellId) + 1);
      const blocks = above.flatMap((cell) => cell.output.shown.peek().blocks);
      return blocks.flatMap((block) => (block.kind === "display" ? [block.display] : []));
    },
    files: {
      base() {
        if (base) return base;
        const address = rest.get<{ url: string }>("/files-address");
        address.catch(() => (base = null));
        return (base = address.then(({ url }) => new URL(url, location.href).href));
      },
      downloadUrl: (path) => rest.url("/file", { path }),
    },
    kernel: notebook.readOnly && !notebook.isApp ? undefined : new SocketLink(notebook),
  };
}

/** A `KernelLink` over the notebook's WebSocket. */
class SocketLink implements KernelLink {
  readonly revive: KernelLink["revive"];
  private readonly listeners = new Set<CommListener>();
  private readonly waiting = new Map<string, (state: CommState) => void>();
  private requests = 0;

  constructor(private readonly notebook: Notebook) {
    const { runs, cells, connection } = notebook;
    const rerun = (id: string) => runs.runCell(cells.get(id)!, "cell_execute_rerun");
    this.revive = notebook.isApp
      ? { label: "Start it", run: (id) => runs.updateApp(id) }
      : { label: "Run the cell again", run: rerun };
    notebook.socket.listen({
      comm_state: ({ request_id, ...state }) => {
        this.waiting.get(request_id)?.(state as CommState);
        this.waiting.delete(request_id);
      },
      comm_message: (message) => this.listeners.forEach((each) => each.message(message)),
      comms_lost: ({ comm_ids }) => this.listeners.forEach((each) => each.lost(comm_ids)),
    });
    let hasDropped = false;
    connection.state.subscribe(({ phase }) => {
      if (phase === "live" && hasDropped) [...this.listeners].forEach((each) => each.reconnected());
      if (phase !== "opening") hasDropped = phase !== "live";
      if (phase === "live") return;
      this.waiting.forEach((resolve) => resolve(NOT_LIVE));
      this.waiting.clear();
    });
  }

  async sync(what: { model_id: string } | { target_name: string }): Promise<CommState> {
    const { connection, socket } = this.notebook;
    await waitFor(() => connection.state.value.phase !== "opening");
    const request_id = String(this.requests++);
    if (!socket.send("comm_sync", { ...what, request_id })) return NOT_LIVE;
    return new Promise((resolve) => this.waiting.set(request_id, resolve));
  }

  send(message: CommSendPayload): void {
    if (JSON.stringify(message).length <= MAX_BUFFER_CHARACTERS) {
      this.notebook.socket.send("comm_send", message);
      return;
    }
    toast("A widget can send at most 11 MB at a time.", { failed: true });
    // The widget sends nothing more until it hears that this was dealt with.
    const content = { execution_state: "idle" };
    const idle = { msg_type: "status", content, metadata: {}, buffers: [] };
    this.listeners.forEach((each) => each.message({ ...idle, reply_to: message.message_id! }));
  }

  listen(listener: CommListener): () => void {
    this.listeners.add(listener);
    return () => void this.listeners.delete(listener);
  }
}
