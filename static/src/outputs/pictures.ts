import type { Notebook } from "../state/notebook";

/** Points the pictures that are named by a relative path at the notebook's own files. */
export function resolveImageUrls(content: DocumentFragment, notebook: Notebook): void {
  for (const picture of content.querySelectorAll("img")) {
    const address = picture.getAttribute("src") ?? "";
    if (/^([^/?#]*:|[/?#]|$)/.test(address)) continue;
    picture.src = notebook.rest.url("/picture", { path: decoded(address.replace(/[?#].*/, "")) });
  }
}

function decoded(path: string): string {
  try {
    return decodeURIComponent(path);
  } catch {
    return path; // A percent sign that escapes nothing is part of the name.
  }
}
