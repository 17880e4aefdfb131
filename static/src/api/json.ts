const LONG_INTEGER = /[:,[]\s*-?\d{16,}\s*[,\]}]/;

/** An integer that a JavaScript number would round, such as a 64-bit id, is kept as its digits. */
export function parseJson<T>(text: string): T {
  if (!LONG_INTEGER.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value: unknown, { source = "" }: { source?: string } = {}) =>
    /^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? source : value,
  );
}
