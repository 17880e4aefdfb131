import { stored } from "./ui/stored";

export const theme = stored<"system" | "light" | "dark">("theme", "system");
export const wide = stored("wide", false);
export const lineNumbers = stored("line-numbers", false);
/** The name that others see. A server with sign-in uses its own instead. */
export const author = stored("author", "");

theme.subscribe((name) => (document.documentElement.dataset.theme = name));

export function toggleTheme(): void {
  const systemIsDark = matchMedia("(prefers-color-scheme: dark)").matches;
  const wantDark = theme.value === "system" ? !systemIsDark : theme.value === "light";
  theme.value = wantDark === systemIsDark ? "system" : wantDark ? "dark" : "light";
}
