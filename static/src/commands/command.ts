import type { MenuItem } from "../ui/Menu";
import { toastOnError } from "../ui/toasts";

/** One thing a user can do. The keyboard, the palette, the menus and the help all read these. */
export interface Command<Target> {
  label: string;
  /** A key with Mod or Alt, Shift-Enter or an F key also works in an editor. "d d" is two presses. */
  keys?: string[];
  danger?: boolean;
  when?: (target: Target) => boolean;
  run: (target: Target) => unknown;
}

/** A command tied to its target, ready to run. */
export interface BoundCommand extends MenuItem {
  keys: string[];
}

/** The commands that apply to `target` now, bound to it. */
export function bind<Target>(commands: Command<Target>[], target: Target): BoundCommand[] {
  return commands
    .filter(({ when }) => when?.(target) ?? true)
    .map(({ label, keys = [], danger, run }) => ({
      label,
      keys,
      danger,
      hint: keys[0] && keyLabel(keys[0]),
      run() {
        const outcome = run(target);
        return outcome instanceof Promise ? toastOnError(outcome) : outcome;
      },
    }));
}

const IS_APPLE = /Mac|iP/.test(navigator.userAgent);

/** A key press as the command table spells it: "Mod-Shift-Enter", "Shift-m", "?". */
export function keyName(event: KeyboardEvent): string {
  const isSymbol = event.key.length === 1 && !/\p{L}/u.test(event.key);
  if (event.key.length === 1 && event.getModifierState("AltGraph")) return event.key;
  // On a Mac, ⌥ ⇧ F types a letter of its own. Other such keys stay as they are, for typing.
  if (event.altKey && event.shiftKey && !event.ctrlKey && event.key === "Ï") return "Alt-Shift-f";
  return [
    (event.ctrlKey || event.metaKey) && "Mod",
    event.altKey && "Alt",
    event.shiftKey && !isSymbol && "Shift",
    event.key.length === 1 ? event.key.toLowerCase() : event.key,
  ]
    .filter(Boolean)
    .join("-");
}

const LABELS: Record<string, string> = {
  Mod: IS_APPLE ? "⌘" : "Ctrl",
  Alt: IS_APPLE ? "⌥" : "Alt",
  Escape: "Esc",
  ArrowUp: "↑",
  ArrowDown: "↓",
  ArrowLeft: "←",
  ArrowRight: "→",
  _: "Shift -",
};

export function keyLabel(name: string): string {
  const label = (key: string) => LABELS[key] ?? (key.length === 1 ? key.toUpperCase() : key);
  return name.split(/[- ]/).map(label).join(" ");
}
