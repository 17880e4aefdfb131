import type { Traits } from "./models";

/** The keys that lead to a binary value, which the widget protocol sends beside the JSON. */
export type BufferPath = (string | number)[];

export function toBase64(bytes: Uint8Array): string {
  return btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
}

/** Puts each buffer back in its place in `state`. */
export function decodeBuffers(state: Traits, paths: BufferPath[], buffers: string[]): void {
  paths.forEach((path, index) => {
    // Own keys only: a path from the kernel must not reach a prototype.
    const holder = path
      .slice(0, -1)
      .reduce<Traits>((node, key) => (Object.hasOwn(node, key) ? node[key] : {}), state);
    holder[path.at(-1)!] = Uint8Array.from(atob(buffers[index] ?? ""), (c) => c.charCodeAt(0));
  });
}

export function encodeBuffers(traits: Traits) {
  const buffer_paths: BufferPath[] = [];
  const buffers: string[] = [];
  function strip(value: unknown, path: BufferPath): unknown {
    if (value instanceof Uint8Array) {
      buffer_paths.push(path);
      buffers.push(toBase64(value));
      return null;
    }
    if (Array.isArray(value)) return value.map((item, index) => strip(item, [...path, index]));
    if (value === null || typeof value !== "object") return value;
    return Object.fromEntries(
      Object.entries(value).map(([key, item]) => [key, strip(item, [...path, key])]),
    );
  }
  return { state: strip(traits, []), buffer_paths, buffers };
}
