import { createContext } from "preact";
import { useContext, useMemo } from "preact/hooks";
import { NotebookContext } from "../state/notebook";
import { decoded } from "./addresses";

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

const NOT_RELATIVE = /^([^/?#]*:|[/?#]|$)/;

/** In a report, which has no notebook: data URLs by path. */
export const EmbeddedPictures = createContext<Record<string, string>>({});

/** Where to get the file at a path, if anywhere. */
type FileUrl = (route: "/picture" | "/file", path: string) => string | undefined;

export function useFileUrl(): FileUrl {
  const [notebook, embedded] = [useContext(NotebookContext), useContext(EmbeddedPictures)];
  return useMemo<FileUrl>(() => {
    if (notebook) return (route, path) => notebook.rest.url(route, { path });
    return (route, path) =>
      route === "/picture" && Object.hasOwn(embedded, path) ? embedded[path] : undefined;
  }, [notebook, embedded]);
}

/** Points the pictures and links that name a relative path at the notebook's own files. */
export function resolveFileUrls(content: DocumentFragment, fileUrl: FileUrl): void {
  const url = (route: "/picture" | "/file", address: string) =>
    fileUrl(route, decoded(address.replace(/[?#].*/, ""))) ?? address;
  for (const picture of content.querySelectorAll("img")) {
    const address = picture.getAttribute("src") ?? "";
    if (!NOT_RELATIVE.test(address)) picture.src = url("/picture", address);
  }
  for (const link of content.querySelectorAll("a[href]")) {
    const address = link.getAttribute("href")!;
    if (!NOT_RELATIVE.test(address)) link.setAttribute("href", url("/file", address));
  }
}
