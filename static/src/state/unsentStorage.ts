/** Where a tab keeps each notebook's unsaved typing between visits. */

const PREFIX = "strata.unsent:";

/** By notebook, what session storage had no room for. It lasts until the page unloads. */
const overflow = new Map<string, string>();

export function readUnsent(path: string): string | null {
  return overflow.get(path) ?? sessionStorage.getItem(PREFIX + path);
}

export function writeUnsent(path: string, edits: string): void {
  removeUnsent(path);
  try {
    sessionStorage.setItem(PREFIX + path, edits);
  } catch {
    overflow.set(path, edits);
  }
}

export function removeUnsent(path: string): void {
  overflow.delete(path);
  sessionStorage.removeItem(PREFIX + path);
}

/** Whether this tab holds unsaved typing for a notebook other than the one at `openPath`. */
export function hasUnsentElsewhere(openPath: string | undefined): boolean {
  const stored = Object.keys(sessionStorage).filter((key) => key.startsWith(PREFIX));
  const paths = [...overflow.keys(), ...stored.map((key) => key.slice(PREFIX.length))];
  return paths.some((path) => path !== openPath);
}
