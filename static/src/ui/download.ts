/** Save a server URL, or text made here, as a file. */
export function download(source: string | Blob, name = ""): void {
  const href = typeof source === "string" ? source : URL.createObjectURL(source);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  if (source instanceof Blob) setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
