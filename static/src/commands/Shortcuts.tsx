import { Dialog } from "../ui/dialogs";
import { keyLabel } from "./command";
import "./commands.css";

type Shortcut = { label: string; keys?: string[] };

const EDITOR_SHORTCUTS: Shortcut[] = [
  { label: "Complete, or indent", keys: ["Tab"] },
  { label: "Show help, or unindent", keys: ["Shift-Tab"] },
  { label: "Comment or uncomment", keys: ["Mod-/"] },
  { label: "Find and replace in the cell", keys: ["Mod-Shift-f"] },
  { label: "Select the next occurrence", keys: ["Mod-d"] },
];

export function Shortcuts({ commands }: { commands: Shortcut[] }) {
  return (
    <Dialog title="Keyboard shortcuts" variant="wide">
      <p class="muted">Single keys work on a selected cell. Esc leaves its editor.</p>
      <dl class="shortcuts">
        {[...commands, ...EDITOR_SHORTCUTS].map(
          ({ label, keys }) =>
            keys && (
              <div>
                <dt>{label}</dt>
                <dd>
                  {keys.map((key) => (
                    <kbd>{keyLabel(key)}</kbd>
                  ))}
                </dd>
              </div>
            ),
        )}
      </dl>
    </Dialog>
  );
}
