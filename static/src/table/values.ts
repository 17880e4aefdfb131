import { asText } from "../ui/format";

const MAX_CHARACTERS = 500;
const MAX_DECIMALS = 6;
const TIMESTAMP = /^\d{4}-\d\d-\d\dT\d\d:\d\d/;

export function fullText(value: unknown): string {
  return asText(value ?? null).slice(0, MAX_CHARACTERS);
}

/** How to write the values of one column so that they line up. */
export function columnFormatter(values: unknown[]): (value: unknown) => string {
  const numbers = values.filter((value) => typeof value === "number");
  const fixed = (value: number) => String(Number(value.toFixed(MAX_DECIMALS)));
  const decimals = Math.max(0, ...numbers.map((value) => fixed(value).split(".")[1]?.length ?? 0));
  const needsExponent = numbers.some(
    (value) => value !== 0 && (Math.abs(value) < 1e-4 || Math.abs(value) > Number.MAX_SAFE_INTEGER),
  );
  const wholeDays = values.every((value) => value == null || /T00:00:00$/.test(String(value)));

  return (value) => {
    if (typeof value === "number") {
      return needsExponent ? value.toExponential(4) : value.toFixed(decimals);
    }
    if (typeof value !== "string" || !TIMESTAMP.test(value)) return fullText(value);
    return wholeDays ? value.slice(0, 10) : fullText(value).replace("T", " ");
  };
}
