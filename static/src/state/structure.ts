import { when } from "../ui/when";
import { author } from "../preferences";
import type { AddCellRequest, CellView } from "../protocol.generated";
import { toast, report } from "../ui/toasts";
import type { Caret, Cell } from "./cell";
import type { Notebook } from "./notebook";

export type Language = NonNullable<AddCellRequest["language"]>;

/** All that is needed to make a cell again. */
export interface Content {
  language: string;
  source?: string;
  tests?: string;
  file?: string;
}

/** Last, when neither is given. */
export interface Place {
  after?: Cell | null;
  before?: Cell | null;
}

let clipboard: Content | null = null;

export function contentOf(cell: Cell): Content {
  const { language, test_source } = cell.view.peek();
  return { language, source: cell.draft.text.peek(), tests: test_source };
}

/** Adding, moving and deleting cells. The server's snapshot, not a guess here, shows the result. */
export class Structure {
  private readonly undoSteps: (() => Promise<unknown>)[] = [];

  constructor(private readonly notebook: Notebook) {}

  async add(content: Partial<Content>, place: Place = {}, caret: Caret = "editor"): Promise<Cell> {
    const { notebook } = this;
    const { tests, ...fields } = content;
    // A neighbour may have been deleted since the place was noted.
    const after_cell_id = notebook.cell(place.after?.id)?.id;
    const before_cell_id = after_cell_id ? undefined : notebook.cell(place.before?.id)?.id;
    const body = { ...fields, after_cell_id, before_cell_id, author: author.peek() || null };
    const { id } = await notebook.rest.post<CellView>("/cells", body);
    const cell = await when(() => notebook.cells.value.find((one) => one.id === id));
    notebook.focus(cell, caret);
    if (tests) await notebook.rest.put(`${cell.path}/tests`, { source: tests });
    return cell;
  }

  async remove(cell: Cell, announce = true): Promise<void> {
    const { notebook } = this;
    const content = contentOf(cell);
    const place = { after: notebook.neighbour(cell, -1), before: notebook.neighbour(cell, 1) };
    notebook.unsent.expectDeletion(cell);
    await notebook.rest.delete(cell.path);
    await when(() => !notebook.cells.value.includes(cell));
    notebook.focus(place.before ?? place.after);
    const restore = () => this.add(content, place, "cell");
    this.undoSteps.push(restore);
    if (announce) {
      toast("Cell deleted", { action: { label: "Undo", run: () => report(this.undo(restore)) } });
    }
  }

  /** Put `cell` on one side of `target`. */
  async move(cell: Cell, target: Cell | undefined, side: "before" | "after"): Promise<void> {
    if (!target || target === cell) return;
    const cells = this.notebook.cells.peek();
    const rest = cells.filter((other) => other !== cell);
    const index = rest.indexOf(target) + (side === "after" ? 1 : 0);
    await this.reorder(rest.toSpliced(index, 0, cell), cell);
    this.undoSteps.push(() => this.reorder(cells, cell));
  }

  async undo(step = this.undoSteps.at(-1)): Promise<void> {
    if (!step || !this.undoSteps.includes(step)) return toast("No deletion or move to undo");
    await step();
    this.undoSteps.splice(this.undoSteps.indexOf(step), 1);
  }

  async setLanguage(cell: Cell, language: Language): Promise<void> {
    cell.draft.save();
    await this.notebook.rest.put(`${cell.path}/language`, { language });
    await when(() => cell.language.value === language);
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
    const next = this.notebook.neighbour(cell, 1);
    if (!next) return;
    cell.draft.edit(`${cell.draft.text.peek().trimEnd()}\n\n${next.draft.text.peek()}`);
    await this.remove(next, false);
    this.notebook.focus(cell);
  }

  private async reorder(cells: Cell[], moved: Cell): Promise<void> {
    const { notebook } = this;
    const before = notebook.cells.peek();
    const editing = document.activeElement?.matches(".cm-content");
    const { cells: now } = await notebook.rest.put<{ cells: CellView[] }>("/cells/reorder", {
      cell_ids: cells.map((cell) => cell.id),
    });
    if (now.some(({ id }, index) => id !== before[index]?.id)) {
      await when(() => notebook.cells.value !== before);
    }
    notebook.focus(moved, editing ? "editor" : "cell");
  }
}
