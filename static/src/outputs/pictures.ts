import type { Notebook } from "../state/notebook";

export type Attachments = Record<string, string>;

/** Makes each `attachment:NAME` a data URL. Sanitising would remove that scheme. */
export function withAttachments(html: string, attachments?: Attachments): string {
  if (!attachments) return html;
  const template = Object.assign(document.createElement("template"), { innerHTML: html });
  for (const picture of template.content.querySelectorAll("img[src^='attachment:']")) {
    const name = picture.getAttribute("src")!.slice("attachment:".length);
    picture.setAttribute("src", attachments[name] ?? attachments[decoded(name)] ?? "");
  }
  return template.innerHTML;
}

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
