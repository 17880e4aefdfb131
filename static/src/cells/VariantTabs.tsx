import { CopyPlus } from "lucide-preact";
import { author } from "../preferences";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { IconButton } from "../ui/Button";
import { Switch } from "../ui/Form";
import { Tabs } from "../ui/Tabs";
import { toastOnError } from "../ui/toasts";
import { waitFor } from "../state/waitFor";

/** A variant group's members. In switch mode a tab picks the one that runs; in a sweep all do. */
export function VariantTabs({ cell, group: name }: { cell: Cell; group: string }) {
  const notebook = useNotebook();
  const group = notebook.settings.variant_groups.find((one) => one.group === name);
  if (!group) return null;
  const { members, mode } = group;

  async function choose(index: number) {
    const member = members[index]!;
    if (mode === "switch")
      notebook.socket.send("variant_set_active", { group: name, name: member.name });
    notebook.cells.focus(
      await waitFor(() => notebook.cells.active.value.find(({ id }) => id === member.cell_id)),
    );
  }
  const setSweep = (on: boolean) =>
    notebook.configure(`/variant-groups/${encodeURIComponent(name)}`, {
      mode: on ? "sweep" : "switch",
    });

  return (
    <span class="variants">
      <span class="cell-name">{name}</span>
      <Tabs
        label={`Variants of ${name}`}
        names={members.map((member) => member.name)}
        selected={members.findIndex((member) => member.cell_id === cell.id)}
        onSelect={(index) => toastOnError(choose(index))}
      />
      <IconButton
        icon={CopyPlus}
        size={13}
        label="Add a variant"
        onClick={() =>
          notebook.socket.send("variant_add", { group: name, author: author.peek() || null })
        }
      />
      <Switch
        label="Sweep"
        checked={mode === "sweep"}
        onChange={(on) => toastOnError(setSweep(on))}
      />
    </span>
  );
}
