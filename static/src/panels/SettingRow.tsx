import { Pencil, Trash2 } from "lucide-preact";
import type { ComponentChildren } from "preact";
import { IconButton } from "../ui/Button";
import { FormDialog, showDialog } from "../ui/dialogs";

interface SettingRowProps {
  name: string;
  detail?: ComponentChildren;
  onEdit?: () => void;
  onRemove?: () => unknown;
  children?: ComponentChildren;
}

/** One named setting in a list. */
export function SettingRow({ name, detail, onEdit, onRemove, children }: SettingRowProps) {
  const confirm = () =>
    showDialog(
      <FormDialog title={`Remove ${name}?`} action="Remove" danger submit={onRemove!}>
        <p>Cells that use it will need to run again, and may fail.</p>
      </FormDialog>,
    );
  return (
    <li class="entry">
      <div class="entry-line">
        <code class="entry-name">{name}</code>
        <span class="entry-detail clipped">{detail}</span>
        {onEdit && <IconButton icon={Pencil} size={13} label={`Edit ${name}`} onClick={onEdit} />}
        {onRemove && (
          <IconButton icon={Trash2} size={13} label={`Remove ${name}`} onClick={confirm} />
        )}
      </div>
      {children}
    </li>
  );
}
