import { computed, signal } from "@preact/signals";
import { ApiError, openNotebook, restClient } from "../api/http";
import { Socket } from "../api/socket";
import type { Opened } from "../protocol.generated";
import type { NotebookRoute } from "../router";

/** Where a `Connection` is in its life cycle. */
export type ConnectionState =
  | { phase: "opening" | "live" | "reconnecting" }
  | { phase: "closed"; message: string; canReopen: boolean };

const MAX_RETRY_MS = 3000;
const ROLES = { notebook: null, app: "app", view: "viewer" };

/** A notebook's session and socket, reopened after dropped connections and server restarts. */
export class Connection {
  readonly socket = new Socket();
  readonly state = signal<ConnectionState>({ phase: "opening" });
  /** Connected, and holding a snapshot from this connection. */
  readonly live = computed(() => this.state.value.phase === "live");
  readonly sessionId = signal<string | null>(null);
  /** The user asked for the editing page, and the server allows only reading. */
  readonly mayOnlyRead = signal(false);
  readonly rest = restClient(() => `/${this.sessionId.peek()}`);
  private attempts = 0;
  private timer = 0;
  private stopped = false;

  constructor(
    private readonly route: NotebookRoute,
    private readonly onOpened: (opened: Opened) => void,
  ) {
    this.sessionId.value = route.session;
    this.socket.listen({
      notebook_state: () => {
        this.attempts = 0;
        if (!this.live.peek()) this.state.value = { phase: "live" };
      },
      session_closed: ({ reason, message }) => {
        this.socket.close();
        this.sessionId.value = null;
        if (reason === "shutdown") this.retry();
        else this.state.value = { phase: "closed", message, canReopen: reason !== "deleted" };
      },
    });
  }

  async start(): Promise<void> {
    try {
      if (!(await this.sessionExists())) {
        const opened = await this.open();
        if (this.stopped) return;
        this.sessionId.value = opened.session_id;
        this.onOpened(opened);
      }
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      // A proxy answers 502 to 504 while the server behind it is down.
      if (error.status === 0 || error.status >= 502) this.retry();
      else this.state.value = { phase: "closed", message: error.message, canReopen: true };
      return;
    }
    if (this.stopped) return;
    this.socket.connect(
      this.sessionId.value!,
      ROLES[this.route.page],
      () => this.socket.send("notebook_sync", {}),
      () => this.retry(),
    );
  }

  reopen(): void {
    this.state.value = { phase: "opening" };
    void this.start();
  }

  stop(): void {
    this.stopped = true;
    clearTimeout(this.timer);
    this.socket.close();
  }

  /** Someone who may only read is given a session for that. */
  private async open(): Promise<Opened> {
    const { path, page } = this.route;
    try {
      return await openNotebook(path, page === "view");
    } catch (error) {
      if (!(error instanceof ApiError && error.status === 403) || page === "view") throw error;
      const opened = await openNotebook(path, true);
      if (page === "notebook") this.mayOnlyRead.value = true;
      return opened;
    }
  }

  /** Asks over REST, because a browser cannot see why a WebSocket upgrade was refused. */
  private async sessionExists(): Promise<boolean> {
    if (this.sessionId.value === null) return false;
    try {
      await this.rest.get("/dag");
      return true;
    } catch (error) {
      if (error instanceof ApiError && error.status === 404) return false;
      throw error;
    }
  }

  private retry(): void {
    if (this.stopped) return;
    this.state.value = { phase: "reconnecting" };
    const delay = Math.min(MAX_RETRY_MS, 200 * 1.5 ** this.attempts++);
    this.timer = window.setTimeout(() => void this.start(), delay);
  }
}
