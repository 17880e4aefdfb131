import { signal, type Signal } from "@preact/signals";

/** A preference that this browser remembers. */
export function stored<T>(name: string, initial: T): Signal<T> {
  const key = `strata.${name}`;
  const saved = localStorage.getItem(key);
  const value = signal(saved === null ? initial : (JSON.parse(saved) as T));
  value.subscribe((current) => localStorage.setItem(key, JSON.stringify(current)));
  return value;
}
