import { signal } from "@preact/signals";

export interface NotebookRoute {
  page: "notebook" | "app" | "view";
  path: string;
  /** A session to join, for someone who may read a notebook but not open it. */
  session: string | null;
}

function parse(): NotebookRoute | null {
  const [page, ...rest] = location.hash.slice(2).split("?");
  const query = new URLSearchParams(rest.join("?"));
  const path = query.get("path");
  if (!path || (page !== "notebook" && page !== "app" && page !== "view")) return null;
  // A session id grants access, so the editing page removes it from the address bar.
  if (page === "notebook") history.replaceState(null, "", linkTo(page, path));
  return { page, path, session: query.get("session") };
}

/** Null on the home page. */
export const route = signal(parse());
addEventListener("hashchange", () => (route.value = parse()));

export const HOME = "#/";

/** A link to a notebook. It names the path, since a session id does not outlive the server. */
export function linkTo(page: NotebookRoute["page"], path: string, session?: string): string {
  const link = `#/${page}?path=${encodeURIComponent(path).replaceAll("%2F", "/")}`;
  return session ? `${link}&session=${session}` : link;
}
