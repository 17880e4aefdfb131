import { ApiError } from "../api/http";
import { author } from "../preferences";
import type { AddCellRequest, CellView, ChangeReply, UndoStep } from "../protocol.generated";
import { toast, toastOnError } from "../ui/toasts";
import type { FocusTarget, Cell } from "./cell";
import type { CellStore } from "./cellStore";
import { toCodePoints } from "./codePoints";
import type { Connection } from "./connection";
import type { UnsentEdit, UnsentEdits } from "./unsent";
import { waitFor } from "./waitFor";

export type Language = NonNullable<AddCellRequest["language"]>;

/** All that is needed to make a cell again. */
export interface CellContent {
  language: string;
  source?: string;
  tests?: string;
  file?: string;
  /** The cell whose settings it takes. As a variant, it then gets a name of its own. */
  copy_of?: string;
}

/** Where to add a cell. With neither field, it goes at the end. */
export interface InsertPosition {
  after?: Cell | null;
  before?: Cell | null;
}

/** `cutFrom` is set until a cut cell has been pasted back into its notebook. */
let clipboard: { content: CellContent; cutFrom?: StructureEditor } | null = null;

export function contentOf(cell: Cell): CellContent {
  const [source, tests] = [cell.draft.text.peek(), cell.tests.text.peek()];
  return { language: cell.language.peek(), source, tests, copy_of: cell.id };
}

/**
 * The operations that rearrange cells, and this tab's undo stack. Each is one request, and
 * waits for its snapshot: the list of cells is never changed optimistically.
 */
export class StructureEditor {
  private undoSteps: UndoStep[] = [];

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
    if (focus !== "cell") this.cells.typing = true;
    // A neighbour may have been deleted since the position was chosen.
    const after_cell_id = this.cells.get(position.after?.id)?.id;
    const before_cell_id = after_cell_id ? undefined : this.cells.get(position.before?.id)?.id;
    const body = { ...fields, after_cell_id, before_cell_id, author: author.peek() || null };
    const { editing } = this.cells;
    const { id } = await this.rest.post<CellView>("/cells", body);
    const cell = await this.arrival(id);
    this.focus(cell, focus, editing);
    if (tests) await this.rest.put(`${cell.path}/tests`, { source: tests });
    return cell;
  }

  async remove(cell: Cell, offerUndo = true): Promise<void> {
    this.cells.focus(cell);
    await this.unsent.flush([cell]);
    const neighbour = this.cells.neighbour(cell, 1) ?? this.cells.neighbour(cell, -1);
    const { undo } = await this.rest.delete<ChangeReply>(cell.path);
    this.undoSteps.push(undo!);
    await waitFor(() => !this.cells.all.value.includes(cell));
    this.focus(this.cells.get(neighbour?.id), "cell", null);
    if (offerUndo) {
      toast("Cell deleted", {
        action: { label: "Undo", run: () => toastOnError(this.undo(undo!)) },
      });
    }
  }

  /** Bring a deleted cell back, by default to its old place. */
  async restore(cellId: string, after?: Cell | null): Promise<void> {
    const path = `/cells/${encodeURIComponent(cellId)}/restore`;
    await this.change(path, { after_cell_id: after?.id }, "cell");
  }

  /** Bring back the cell of an orphaned edit, or make a new one if the server has no record. */
  async restoreOrphan(orphan: UnsentEdit): Promise<void> {
    const { cellId, language, source, isTests } = orphan;
    try {
      await this.restore(cellId);
    } catch (error) {
      if (!(error instanceof ApiError && error.status === 404)) throw error;
      await this.add({ language, [isTests ? "tests" : "source"]: source });
      this.unsent.discard(orphan);
    }
  }

  /** Put `cell` on one side of `target`. */
  async move(cell: Cell, target: Cell | undefined, side: "before" | "after"): Promise<void> {
    if (!target || target === cell) return;
    const focus = this.cells.editing === cell ? "editor" : "cell";
    await this.change(`${cell.path}/move`, { [`${side}_cell_id`]: target.id }, focus);
  }

  /** Send a request that rewrites many cells, and offer to undo it. Call `save` first. */
  async rewrite<Reply extends Pick<ChangeReply, "undo">>(
    path: string,
    body: object,
    describe: (reply: Reply) => string,
  ): Promise<void> {
    const reply = await this.rest.post<Reply>(path, body);
    const { undo } = reply;
    if (undo) this.undoSteps.push(undo);
    const action = undo ? { label: "Undo", run: () => toastOnError(this.undo(undo)) } : undefined;
    toast(describe(reply), { action });
  }

  /** A step that can never work is dropped, so that the ones before it can be reached. */
  async undo(step = this.undoSteps.findLast((each) => this.isDue(each))): Promise<void> {
    if (!step || !this.undoSteps.includes(step) || !this.isDue(step)) {
      return toast("Nothing to undo");
    }
    const rewritten = step.edits?.map(({ cell_id }) => cell_id) ?? [];
    const ids = step.other_id ? [step.cell_id, step.other_id] : rewritten;
    await this.save(ids.flatMap((id) => this.cells.get(id) ?? []));
    const drop = () => (this.undoSteps = this.undoSteps.filter((other) => other !== step));
    const undoing = rewritten.length
      ? this.rest.post("/undo", step)
      : this.change("/undo", step, "cell");
    await undoing.catch((error: unknown) => {
      if (error instanceof ApiError && [400, 404].includes(error.status)) drop();
      throw error;
    });
    drop();
  }

  async setLanguage(cell: Cell, language: Language): Promise<void> {
    cell.draft.save();
    await this.rest.put(`${cell.path}/language`, { language });
    await waitFor(() => cell.language.value === language);
  }

  copy(cell: Cell): void {
    clipboard = { content: contentOf(cell) };
  }

  async cut(cell: Cell): Promise<void> {
    clipboard = { content: contentOf(cell), cutFrom: this };
    await this.remove(cell, false);
  }

  /** A cell that was cut here comes back as itself. Anything else is a copy. */
  async paste(after: Cell | null): Promise<void> {
    if (!clipboard) return;
    const { content, cutFrom } = clipboard;
    if (cutFrom === this && !this.cells.get(content.copy_of)) {
      await this.restore(content.copy_of!, after);
      clipboard = { content };
    } else await this.add(content, { after }, "cell");
  }

  async split(cell: Cell, position: number): Promise<void> {
    const offset = toCodePoints(cell.draft.text.peek(), position);
    await this.save([cell]);
    const base_hash = cell.draft.base.peek().hash;
    await this.change(`${cell.path}/split`, { offset, base_hash }, "start");
  }

  async mergeWithNext(cell: Cell): Promise<void> {
    this.cells.folds.set([cell], false);
    const next = this.cells.neighbour(cell, 1);
    if (!next) return;
    await this.save([cell, next]);
    await this.change(`${cell.path}/merge`, { other_cell_id: next.id }, "cell");
  }

  /** A deletion needs no undoing once its cell is back. */
  private isDue({ action, cell_id }: UndoStep): boolean {
    return action !== "delete" || !this.cells.get(cell_id);
  }

  /** Throws unless all typing in these cells gets saved. */
  async save(cells: Cell[]): Promise<void> {
    if (!(await this.unsent.flush(cells))) {
      throw new Error("Nothing was changed, because a cell has typing that is not saved yet.");
    }
  }

  private async change(path: string, body: object, focus: FocusTarget): Promise<void> {
    const { editing } = this.cells;
    const before = this.cells.all.peek();
    const { cell_id, undo, cells } = await this.rest.post<ChangeReply>(path, body);
    if (undo) this.undoSteps.push(undo);
    if (!cells.some(({ id }) => id === cell_id)) return; // The notebook has another fault.
    if (cells.length !== before.length || cells.some(({ id }, at) => id !== before[at]!.id)) {
      await waitFor(() => this.cells.all.value !== before);
    }
    this.focus(await this.arrival(cell_id), focus, editing);
  }

  private arrival(cellId: string): Promise<Cell> {
    return waitFor(() => this.cells.all.value.find(({ id }) => id === cellId));
  }

  /** Move the focus, unless the user has gone into another editor while the server worked. */
  private focus(cell: Cell | undefined, target: FocusTarget, editingBefore: Cell | null): void {
    if ([null, editingBefore].includes(this.cells.editing)) this.cells.focus(cell, target);
  }
}
