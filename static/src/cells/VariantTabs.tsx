import { CopyPlus } from "lucide-preact";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { IconButton } from "../ui/Button";
import { Switch } from "../ui/Form";
import { Tabs } from "../ui/Tabs";
import { toastOnError } from "../ui/toasts";

/** A variant group's members. In switch mode a tab picks the one that runs; in a sweep all do. */
export function VariantTabs({ cell, group: name }: { cell: Cell; group: string }) {
  const notebook = useNotebook();
  const group = notebook.settings.variant_groups.find((one) => one.group === name);
  if (!group) return null;
  const { members, mode } = group;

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
        onSelect={(index) => toastOnError(notebook.variants.choose(group, index))}
      />
      <IconButton
        icon={CopyPlus}
        size={13}
        label="Add a variant"
        onClick={() => toastOnError(notebook.variants.add(name))}
      />
      <Switch
        label="Sweep"
        checked={mode === "sweep"}
        onChange={(on) => toastOnError(setSweep(on))}
      />
    </span>
  );
}
