const IS_APPLE = /Mac|iP/.test(navigator.userAgent);

/** A key press as the command table spells it: "Mod-Shift-Enter", "Shift-m", "?". */
export function keyName(event: KeyboardEvent): string {
  const isSymbol = event.key.length === 1 && !/\p{L}/u.test(event.key);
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
  _: "Shift -",
};

export function keyLabel(name: string): string {
  const label = (key: string) => LABELS[key] ?? (key.length === 1 ? key.toUpperCase() : key);
  return name.split(/[- ]/).map(label).join(" ");
}
