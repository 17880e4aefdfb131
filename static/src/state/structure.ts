import { author } from "../preferences";
import type { AddCellRequest, CellView } from "../protocol.generated";
import { toast, toastOnError } from "../ui/toasts";
import type { FocusTarget, Cell } from "./cell";
import type { CellStore } from "./cellStore";
import type { Connection } from "./connection";
import type { UnsentEdits } from "./unsent";
import { waitFor } from "./waitFor";

export type Language = NonNullable<AddCellRequest["language"]>;

/** All that is needed to make a cell again. */
export interface CellContent {
  language: string;
  source?: string;
  tests?: string;
  file?: string;
}

/** Where to add a cell. With neither field, it goes at the end. */
export interface InsertPosition {
  after?: Cell | null;
  before?: Cell | null;
}

let clipboard: CellContent | null = null;

export function contentOf(cell: Cell): CellContent {
  const { language, test_source } = cell.view.peek();
  return { language, source: cell.draft.text.peek(), tests: test_source };
}

/**
 * The operations that add, move and delete cells, and their undo stack. Each asks the server and
 * waits for its snapshot: the list of cells is never changed optimistically.
 */
export class StructureEditor {
  private readonly undoSteps: (() => Promise<unknown>)[] = [];

  constructor(
    private readonly rest: Connection["rest"],
    private readonly cells: CellStore,
    private readonly unsent: UnsentEdits,
  ) {}

  async add(
    content: Partial<CellContent>,
    position: InsertPosition = {},
    focus: FocusTarget = "editor",
  ): Promise<Cell> {
    const { tests, ...fields } = content;
    // A neighbour may have been deleted since the position was chosen.
    const after_cell_id = this.cells.get(position.after?.id)?.id;
    const before_cell_id = after_cell_id ? undefined : this.cells.get(position.before?.id)?.id;
    const body = { ...fields, after_cell_id, before_cell_id, author: author.peek() || null };
    const { id } = await this.rest.post<CellView>("/cells", body);
    const cell = await waitFor(() => this.cells.all.value.find((one) => one.id === id));
    this.cells.focus(cell, focus);
    if (tests) await this.rest.put(`${cell.path}/tests`, { source: tests });
    return cell;
  }

  async remove(cell: Cell, offerUndo = true): Promise<void> {
    const content = contentOf(cell);
    const position = {
      after: this.cells.neighbour(cell, -1),
      before: this.cells.neighbour(cell, 1),
    };
    this.unsent.expectDeletion(cell);
    await this.rest.delete(cell.path);
    await waitFor(() => !this.cells.all.value.includes(cell));
    this.cells.focus(position.before ?? position.after);
    const restore = () => this.add(content, position, "cell");
    this.undoSteps.push(restore);
    if (offerUndo) {
      toast("Cell deleted", {
        action: { label: "Undo", run: () => toastOnError(this.undo(restore)) },
      });
    }
  }

  /** Put `cell` on one side of `target`. */
  async move(cell: Cell, target: Cell | undefined, side: "before" | "after"): Promise<void> {
    if (!target || target === cell) return;
    const cells = this.cells.all.peek();
    const others = cells.filter((other) => other !== cell);
    const index = others.indexOf(target) + (side === "after" ? 1 : 0);
    await this.reorder(others.toSpliced(index, 0, cell), cell);
    this.undoSteps.push(() => this.reorder(cells, cell));
  }

  async undo(step = this.undoSteps.at(-1)): Promise<void> {
    if (!step || !this.undoSteps.includes(step)) return toast("No deletion or move to undo");
    await step();
    this.undoSteps.splice(this.undoSteps.indexOf(step), 1);
  }

  async setLanguage(cell: Cell, language: Language): Promise<void> {
    cell.draft.save();
    await this.rest.put(`${cell.path}/language`, { language });
    await waitFor(() => cell.language.value === language);
  }

  copy(cell: Cell): void {
    clipboard = contentOf(cell);
  }

  async paste(after: Cell | null): Promise<void> {
    if (clipboard) await this.add(clipboard, { after }, "cell");
  }

  /** The new cell is made first, so that a failure loses no text. */
  async split(cell: Cell, position: number): Promise<void> {
    const text = cell.draft.text.peek();
    const source = text.slice(position).replace(/^\n+/, "");
    await this.add({ language: cell.language.peek(), source }, { after: cell }, "start");
    cell.draft.edit(text.slice(0, position).replace(/\n+$/, ""));
  }

  async mergeWithNext(cell: Cell): Promise<void> {
    const next = this.cells.neighbour(cell, 1);
    if (!next) return;
    cell.draft.edit(`${cell.draft.text.peek().trimEnd()}\n\n${next.draft.text.peek()}`);
    await this.remove(next, false);
    this.cells.focus(cell);
  }

  private async reorder(cells: Cell[], moved: Cell): Promise<void> {
    const before = this.cells.all.peek();
    const editing = document.activeElement?.matches(".cm-content");
    const { cells: now } = await this.rest.put<{ cells: CellView[] }>("/cells/reorder", {
      cell_ids: cells.map((cell) => cell.id),
    });
    if (now.some(({ id }, index) => id !== before[index]?.id)) {
      await waitFor(() => this.cells.all.value !== before);
    }
    this.cells.focus(moved, editing ? "editor" : "cell");
  }
}
