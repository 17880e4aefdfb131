import { author } from "../preferences";
import type { DagCell, NewVariantReply, VariantGroupView } from "../protocol.generated";
import type { CellStore } from "./cellStore";
import type { Connection } from "./connection";
import { waitFor } from "./waitFor";

/** The operations that choose and add variants. The focus follows the active one. */
export class Variants {
  constructor(
    private readonly connection: Connection,
    private readonly cells: CellStore,
  ) {}

  async choose({ group, mode, members }: VariantGroupView, index: number): Promise<void> {
    const { name, cell_id } = members[index]!;
    if (mode === "switch") this.connection.socket.send("variant_set_active", { group, name });
    await this.focusWhenActive(cell_id);
  }

  async add(group: string): Promise<void> {
    const path = `/variant-groups/${encodeURIComponent(group)}/variants`;
    const body = { author: author.peek() || null };
    await this.focusWhenActive(
      (await this.connection.rest.post<NewVariantReply>(path, body)).new_cell_id,
    );
  }

  /** Keep a cell active when typing here names or renames its variant. Call before `applyOutline`. */
  followEdit(outline: DagCell): void {
    const { variant_group: group, variant_name: name, annotation_diagnostics: found } = outline;
    const old = this.cells.get(outline.id)?.view.peek();
    if (!old || !group || !name) return;
    const isOwnEdit = outline.source === null && outline.source_hash !== old.source_hash;
    if (!isOwnEdit || (old.variant_group === group && old.variant_name === name)) return;
    if (!outline.variant_active || found.some(({ code }) => code === "variant_active_unknown")) {
      this.connection.socket.send("variant_set_active", { group, name });
    }
  }

  private async focusWhenActive(cellId: string): Promise<void> {
    const cell = await waitFor(() => this.cells.active.value.find(({ id }) => id === cellId));
    if (!this.cells.typing) this.cells.focus(cell);
  }
}
