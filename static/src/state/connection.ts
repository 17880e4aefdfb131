import { computed, signal } from "@preact/signals";
import { ApiError, client } from "../api/http";
import { openNotebook } from "../api/opening";
import { Socket } from "../api/socket";
import type { Opened } from "../protocol.generated";
import type { NotebookRoute } from "../router";

export type Link =
  | { phase: "opening" | "live" | "reconnecting" }
  | { phase: "closed"; message: string; canReopen: boolean };

const MAX_RETRY_MS = 3000;

/** Keeps a session and its socket going through dropped connections and server restarts. */
export class Connection {
  readonly socket = new Socket();
  readonly link = signal<Link>({ phase: "opening" });
  /** Connected, and holding a snapshot from this connection. */
  readonly live = computed(() => this.link.value.phase === "live");
  readonly sessionId = signal<string | null>(null);
  readonly rest = client(() => `/${this.sessionId.peek()}`);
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
        if (!this.live.peek()) this.link.value = { phase: "live" };
      },
      session_closed: ({ reason, message }) => {
        this.socket.close();
        this.sessionId.value = null;
        if (reason === "shutdown") this.retry();
        else this.link.value = { phase: "closed", message, canReopen: reason !== "deleted" };
      },
    });
  }

  async start(): Promise<void> {
    try {
      if (!(await this.sessionSurvives())) {
        const opened = await openNotebook(this.route.path);
        if (this.stopped) return;
        this.sessionId.value = opened.session_id;
        this.onOpened(opened);
      }
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      // A proxy answers 502 to 504 while the server behind it is away.
      if (error.status === 0 || error.status >= 502) this.retry();
      else this.link.value = { phase: "closed", message: error.message, canReopen: true };
      return;
    }
    if (this.stopped) return;
    this.socket.connect(
      this.sessionId.value!,
      this.route.page === "app",
      () => this.socket.send("notebook_sync", {}),
      () => this.retry(),
    );
  }

  reopen(): void {
    this.link.value = { phase: "opening" };
    void this.start();
  }

  stop(): void {
    this.stopped = true;
    clearTimeout(this.timer);
    this.socket.close();
  }

  /** A browser cannot see why an upgrade was refused, so the question goes over REST. */
  private async sessionSurvives(): Promise<boolean> {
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
    this.link.value = { phase: "reconnecting" };
    const delay = Math.min(MAX_RETRY_MS, 200 * 1.5 ** this.attempts++);
    this.timer = window.setTimeout(() => void this.start(), delay);
  }
}
