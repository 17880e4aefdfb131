import type { Cell } from "../state/cell";
import type { Notebook } from "../state/notebook";
import type { MenuItem } from "../ui/Menu";
import { report } from "../ui/toasts";
import { keyLabel } from "./keys";

/** One thing a user can do. The keyboard, the palette, the menus and the help all read these. */
export interface Command<Target extends Cell | Notebook> {
  label: string;
  /** A key with Mod, Alt or Shift-Enter also works in an editor. "d d" is two presses. */
  keys?: string[];
  danger?: boolean;
  when?: (target: Target) => boolean;
  run: (target: Target) => unknown;
}

export interface BoundCommand extends MenuItem {
  keys: string[];
}

/** Those of `commands` that apply to `target` now, ready to run. */
export function bind<Target extends Cell | Notebook>(
  commands: Command<Target>[],
  target: Target,
): BoundCommand[] {
  return commands
    .filter(({ when }) => when?.(target) ?? true)
    .map(({ label, keys = [], danger, run }) => ({
      label,
      keys,
      danger,
      hint: keys[0] && keyLabel(keys[0]),
      run() {
        const outcome = run(target);
        return outcome instanceof Promise ? report(outcome) : outcome;
      },
    }));
}
