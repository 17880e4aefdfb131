import { signal, type Signal } from "@preact/signals";

/** A preference that this browser remembers, unless it denies storage to an embedded page. */
export function stored<T>(name: string, initial: T): Signal<T> {
  const key = `strata.${name}`;
  const value = signal(initial);
  try {
    value.value = JSON.parse(localStorage.getItem(key) ?? "null") ?? initial;
    value.subscribe((current) => localStorage.setItem(key, JSON.stringify(current)));
  } catch {
    // The preference then lasts as long as the page.
  }
  return value;
}
