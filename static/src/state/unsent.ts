import { signal } from "@preact/signals";
import type { Cell } from "./cell";
import type { Version } from "./draft";
import type { Notebook } from "./notebook";

export interface Typing {
  cellId: string;
  language: string;
  source: string;
  base: Version;
}

function typingIn(cell: Cell): Typing {
  const { id: cellId, language, draft } = cell;
  return { cellId, language: language.peek(), source: draft.text.peek(), base: draft.base.peek() };
}

/** Typing that the server does not have: kept over a reload, and when its cell is deleted. */
export class UnsentTyping {
  /** Typing whose cell someone else deleted. */
  readonly orphans = signal<Typing[]>([]);
  private readonly deletedHere = new WeakSet<Cell>();

  constructor(private readonly notebook: Notebook) {}

  private get key(): string {
    return `strata.unsent:${this.notebook.path}`;
  }

  expectDeletion(cell: Cell): void {
    this.deletedHere.add(cell);
  }

  rescue(cell: Cell): void {
    cell.draft.discard();
    if (!cell.draft.dirty.peek() || this.deletedHere.has(cell)) return;
    this.orphans.value = [...this.orphans.peek(), typingIn(cell)];
  }

  forget(orphan: Typing): void {
    this.orphans.value = this.orphans.peek().filter((other) => other !== orphan);
  }

  /** Send what can be sent, and store all of it for this tab's next visit. */
  keep(): void {
    const { notebook } = this;
    if (notebook.readOnly || !notebook.loaded.peek()) return;
    notebook.saveAll();
    const dirty = notebook.cells.peek().filter((cell) => cell.draft.dirty.peek());
    const typing = [...dirty.map(typingIn), ...this.orphans.peek()];
    sessionStorage.setItem(this.key, JSON.stringify(typing));
  }

  restore(): void {
    if (this.notebook.readOnly) return;
    for (const typing of JSON.parse(sessionStorage.getItem(this.key) ?? "[]") as Typing[]) {
      const cell = this.notebook.cell(typing.cellId);
      if (cell) cell.draft.restore(typing.source, typing.base);
      else this.orphans.value = [...this.orphans.peek(), typing];
    }
    sessionStorage.removeItem(this.key);
  }

  /** Closing the tab would lose what is stored, so that asks first if some of it cannot be sent. */
  keepOnLeaving(): () => void {
    const onLeave = (event: Event) => {
      this.keep();
      const live = this.notebook.connection.live.peek();
      const stuck = ({ draft, status }: Cell) =>
        draft.dirty.peek() && (!live || draft.obstacle.peek() || status.peek() === "running");
      if (this.orphans.peek().length || this.notebook.cells.peek().some(stuck)) {
        event.preventDefault();
      }
    };
    addEventListener("beforeunload", onLeave);
    return () => removeEventListener("beforeunload", onLeave);
  }
}
