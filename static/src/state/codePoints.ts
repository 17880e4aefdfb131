/** The server counts code points, and the editor UTF-16 units, of which an emoji has two. */
export function toCodePoints(text: string, position: number): number {
  return [...text.slice(0, position)].length;
}

export function toPosition(text: string, codePoints: number): number {
  if (!/[\u{10000}-\u{10ffff}]/u.test(text)) return Math.min(codePoints, text.length);
  return [...text].slice(0, codePoints).join("").length;
}
