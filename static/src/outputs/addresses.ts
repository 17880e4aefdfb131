/** A part of an address without its escapes. Unlike `decodeURIComponent`, it never throws. */
export function decoded(path: string): string {
  try {
    return decodeURIComponent(path);
  } catch {
    return path; // A percent sign that escapes nothing is part of the name.
  }
}
