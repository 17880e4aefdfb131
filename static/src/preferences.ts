import { signal, type Signal } from "@preact/signals";

/** A preference that this browser remembers, unless it denies storage to an embedded page. */
export function stored<T>(name: string, initial: T): Signal<T> {
  const key = `strata.${name}`;
  const value = signal(initial);
  try {
    value.value = JSON.parse(localStorage.getItem(key) ?? "null") ?? initial;
    value.subscribe((current) => localStorage.setItem(key, JSON.stringify(current)));
  } catch {
    // The preference then lasts as long as the page.
  }
  return value;
}

export const theme = stored<"system" | "light" | "dark">("theme", "system");
export const wide = stored("wide", false);
export const lineNumbers = stored("line-numbers", false);
export const vim = stored("vim", false);
export const diagnostics = stored("diagnostics", true);
/** The name that others see. A server with sign-in uses its own instead. */
export const author = stored("author", "");

theme.subscribe((name) => (document.documentElement.dataset.theme = name));

export function toggleTheme(): void {
  const systemIsDark = matchMedia("(prefers-color-scheme: dark)").matches;
  const wantDark = theme.value === "system" ? !systemIsDark : theme.value === "light";
  if (wantDark === systemIsDark) theme.value = "system";
  else theme.value = wantDark ? "dark" : "light";
}
