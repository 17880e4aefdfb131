import { signal } from "@preact/signals";
import { linkTo } from "../router";
import { toast, toastOnError } from "../ui/toasts";
import type { Cell } from "./cell";
import type { CellStore } from "./cellStore";
import type { Connection } from "./connection";
import type { Draft, Version } from "./draft";
import { readUnsent, removeUnsent, writeUnsent } from "./unsentStorage";
import { waitFor } from "./waitFor";

/** A cell's source or tests that the server has not saved, and the version they were based on. */
export interface UnsentEdit {
  cellId: string;
  language: string;
  source: string;
  base: Version;
  isTests?: boolean;
}

function editOf(cell: Cell, draft: Draft): UnsentEdit {
  const [source, base] = [draft.text.peek(), draft.base.peek()];
  return {
    cellId: cell.id,
    language: cell.language.peek(),
    source,
    base,
    isTests: draft === cell.tests,
  };
}

function unsaved(cell: Cell): Draft[] {
  return cell.drafts.filter(({ dirty }) => dirty.peek());
}

export function draftFor(cell: Cell, { isTests }: UnsentEdit): Draft {
  return isTests ? cell.tests : cell.draft;
}

/** The keeper of typing that is not on disk: through conflicts, deletions and leaving the page. */
export class UnsentEdits {
  /** Edits whose cell has been deleted. */
  readonly orphans = signal<UnsentEdit[]>([]);
  private restored = false;

  constructor(
    private readonly notebookPath: string,
    private readonly cells: CellStore,
    private readonly connection: Connection,
  ) {}

  /** Save these cells, and wait until each is saved or cannot be. Returns whether all were. */
  async flush(cells = this.cells.all.peek()): Promise<boolean> {
    const isSaving = (cell: Cell, draft: Draft) =>
      draft.dirty.value &&
      !draft.saveError.value &&
      this.cells.all.value.includes(cell) &&
      (draft === cell.tests || cell.status.value !== "running");
    cells.flatMap(unsaved).forEach((draft) => draft.save());
    await waitFor(
      () =>
        !this.connection.live.value ||
        !cells.some((cell) => cell.drafts.some((draft) => isSaving(cell, draft))),
    ).catch(() => {});
    return !cells.flatMap(unsaved).length;
  }

  /** End a conflict. The version that loses is put in the history first. */
  async resolveConflict(cell: Cell, draft: Draft, winner: "mine" | "theirs"): Promise<void> {
    for (;;) {
      const [mine, conflict] = [draft.text.peek(), draft.saveError.peek()];
      if (conflict?.kind !== "conflict") return;
      const theirs = conflict.theirs.source;
      await this.keepInHistory(cell, draft, winner === "mine" ? theirs : mine, "conflict");
      // If either version changed meanwhile, the one that loses has to be kept again.
      if (draft.text.peek() === mine && draft.saveError.peek() === conflict) {
        return draft.resolveConflict(winner === "mine" ? mine : theirs);
      }
    }
  }

  /** Whoever was typing in the cell is told, even if all that they typed had been saved. */
  onCellRemoved(cell: Cell): void {
    cell.drafts.forEach((draft) => draft.cancelSave());
    const drafts = unsaved(cell);
    if (!drafts.length && this.cells.editing === cell) drafts.push(cell.draft);
    this.orphans.value = [...this.orphans.peek(), ...drafts.map((draft) => editOf(cell, draft))];
  }

  discard(orphan: UnsentEdit): void {
    this.orphans.value = this.orphans.peek().filter((other) => other !== orphan);
  }

  /** Give a cell that has come back the edits that it had when it was deleted. */
  reunite(cell: Cell): void {
    for (const orphan of this.orphans.peek().filter(({ cellId }) => cellId === cell.id)) {
      this.discard(orphan);
      if (orphan.source === orphan.base.source) continue;
      draftFor(cell, orphan).restore(orphan.source, orphan.base);
      draftFor(cell, orphan).save();
    }
  }

  /** Put the stored edits back in their cells. Call it once the cells are loaded. */
  restore(): void {
    this.restored = true;
    const edits = JSON.parse(readUnsent(this.notebookPath) ?? "[]") as UnsentEdit[];
    for (const edit of edits) {
      const cell = this.cells.get(edit.cellId);
      if (cell) draftFor(cell, edit).restore(edit.source, edit.base);
      else this.orphans.value = [...this.orphans.peek(), edit];
    }
    removeUnsent(this.notebookPath);
  }

  /** Finish saving as the user goes to another page, and tell them of whatever cannot be saved. */
  async leave(): Promise<void> {
    if (!this.store()) return;
    await this.flush();
    this.cells.drafts.forEach((draft) => draft.cancelSave());
    const isTakenOver = readUnsent(this.notebookPath) === null; // By a new visit.
    if (isTakenOver || !this.store()) return;
    this.keepAllInHistory();
    toast("Some of your typing is not saved yet. It is kept in this tab.", {
      failed: true,
      action: {
        label: "Go back",
        run: () => (location.hash = linkTo("notebook", this.notebookPath)),
      },
    });
  }

  /**
   * Store the edits when the page unloads. Session storage ends with the tab, so the browser asks
   * first if there are any. Returns the function that stops listening.
   */
  storeOnUnload(): () => void {
    const onUnload = (event: Event) => {
      this.cells.saveAll();
      if (!this.store()) return;
      this.keepAllInHistory();
      event.preventDefault();
    };
    addEventListener("beforeunload", onUnload);
    return () => removeEventListener("beforeunload", onUnload);
  }

  /** Put the unsaved edits in session storage for this tab's next visit. Says if there were any. */
  private store(): boolean {
    // Until `restore` has run, storing would overwrite the edits from the last visit.
    if (!this.restored) return false;
    const edits = [
      ...this.cells.all.peek().flatMap((cell) => unsaved(cell).map((draft) => editOf(cell, draft))),
      ...this.orphans.peek().filter(({ source, base }) => source !== base.source),
    ];
    if (edits.length) writeUnsent(this.notebookPath, JSON.stringify(edits));
    else removeUnsent(this.notebookPath);
    return edits.length > 0;
  }

  private keepAllInHistory(): void {
    for (const cell of this.connection.live.peek() ? this.cells.all.peek() : []) {
      for (const draft of unsaved(cell)) {
        void toastOnError(this.keepInHistory(cell, draft, draft.text.peek(), "unsaved"));
      }
    }
  }

  private keepInHistory(cell: Cell, draft: Draft, source: string, reason: "conflict" | "unsaved") {
    const body = { source, reason, is_tests: draft === cell.tests };
    return this.connection.rest.post(`${cell.path}/history`, body);
  }
}
