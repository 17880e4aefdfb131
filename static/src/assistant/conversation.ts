import { signal } from "@preact/signals";
import type { AssistantEntry, AssistantStatePayload } from "../protocol.generated";
import type { Notebook } from "../state/notebook";
import { toast } from "../ui/toasts";

const PANEL_ID = "assistant";

/** The chat with the assistant. It outlives the panel, so that no approval request is missed. */
export class Conversation {
  private static readonly all = new WeakMap<Notebook, Conversation>();

  /** Null until the server has answered. */
  readonly state = signal<Omit<AssistantStatePayload, "entries"> | null>(null);
  readonly entries = signal<AssistantEntry[]>([]);
  readonly draft = signal("");

  static of(notebook: Notebook): Conversation {
    if (!this.all.has(notebook)) this.all.set(notebook, new Conversation(notebook));
    return this.all.get(notebook)!;
  }

  private constructor(private readonly notebook: Notebook) {
    notebook.socket.listen({
      assistant_state: ({ entries, ...state }) => {
        this.state.value = state;
        this.entries.value = entries;
      },
      assistant_entry: ({ entry }) => this.upsert(entry),
      assistant_delta: ({ entry_id, text }) => {
        const entry = this.entries.peek().find(({ id }) => id === entry_id);
        if (entry) this.upsert({ ...entry, text: entry.text + text });
      },
    });
  }

  ask(): void {
    const { socket, cells } = this.notebook;
    const text = this.draft.peek().trim();
    if (!text || this.state.peek()?.busy) return;
    this.notebook.cells.saveAll(); // The assistant must see the text that is on the screen.
    socket.send("assistant_ask", { text, cell_id: cells.selected.peek()?.id ?? null });
  }

  private upsert(entry: AssistantEntry): void {
    const entries = this.entries.peek();
    const at = entries.findIndex(({ id }) => id === entry.id);
    this.entries.value = at < 0 ? [...entries, entry] : entries.with(at, entry);
    // Clear the input only when the server echoes it, so that a lost question can be sent again.
    if (entry.kind === "user" && entry.text === this.draft.peek().trim()) this.draft.value = "";
    const { panel } = this.notebook;
    if (entry.status === "waiting" && panel.peek() !== PANEL_ID) {
      const action = { label: "Review", run: () => (panel.value = PANEL_ID) };
      toast("The assistant waits for your approval.", { action });
    }
  }
}
