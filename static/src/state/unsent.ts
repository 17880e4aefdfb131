import { signal, type ReadonlySignal } from "@preact/signals";
import type { Cell } from "./cell";
import type { CellStore } from "./cellStore";
import type { Version } from "./draft";

/** A cell's text that the server has not saved, and the version that it was based on. */
export interface UnsentEdit {
  cellId: string;
  language: string;
  source: string;
  base: Version;
}

function unsentEditOf(cell: Cell): UnsentEdit {
  const { id: cellId, language, draft } = cell;
  return { cellId, language: language.peek(), source: draft.text.peek(), base: draft.base.peek() };
}

/** The store of unsaved edits that must survive a page reload, or the deletion of their cell. */
export class UnsentEdits {
  /** Edits whose cell someone else deleted. */
  readonly orphans = signal<UnsentEdit[]>([]);
  private readonly deletedHere = new WeakSet<Cell>();
  private readonly storageKey: string;
  private restored = false;

  constructor(
    notebookPath: string,
    private readonly cells: CellStore,
    private readonly live: ReadonlySignal<boolean>,
  ) {
    this.storageKey = `strata.unsent:${notebookPath}`;
  }

  /** Note that this tab is deleting `cell`, so that its edit does not become an orphan. */
  expectDeletion(cell: Cell): void {
    this.deletedHere.add(cell);
  }

  onCellRemoved(cell: Cell): void {
    cell.draft.cancelSave();
    if (!cell.draft.dirty.peek() || this.deletedHere.has(cell)) return;
    this.orphans.value = [...this.orphans.peek(), unsentEditOf(cell)];
  }

  discard(orphan: UnsentEdit): void {
    this.orphans.value = this.orphans.peek().filter((other) => other !== orphan);
  }

  /** Try to save every edit, and also put them in session storage for this tab's next visit. */
  store(): void {
    // Until `restore` has run, storing would overwrite the edits from the last visit.
    if (!this.restored) return;
    this.cells.saveAll();
    const dirty = this.cells.all.peek().filter((cell) => cell.draft.dirty.peek());
    const edits = [...dirty.map(unsentEditOf), ...this.orphans.peek()];
    sessionStorage.setItem(this.storageKey, JSON.stringify(edits));
  }

  /** Put the stored edits back in their cells. Call it once the cells are loaded. */
  restore(): void {
    this.restored = true;
    for (const edit of JSON.parse(
      sessionStorage.getItem(this.storageKey) ?? "[]",
    ) as UnsentEdit[]) {
      const cell = this.cells.get(edit.cellId);
      if (cell) cell.draft.restore(edit.source, edit.base);
      else this.orphans.value = [...this.orphans.peek(), edit];
    }
    sessionStorage.removeItem(this.storageKey);
  }

  /**
   * Store the edits when the page unloads. Session storage ends with the tab, so the browser asks
   * first if an edit cannot be saved. Returns the function that stops listening.
   */
  storeOnUnload(): () => void {
    const onUnload = (event: Event) => {
      this.store();
      const live = this.live.peek();
      const cannotSave = ({ draft, status }: Cell) =>
        draft.dirty.peek() && (!live || draft.saveError.peek() || status.peek() === "running");
      if (this.orphans.peek().length || this.cells.all.peek().some(cannotSave)) {
        event.preventDefault();
      }
    };
    addEventListener("beforeunload", onUnload);
    return () => removeEventListener("beforeunload", onUnload);
  }
}
