import type { RefObject } from "preact";
import { useEffect, useLayoutEffect, useState } from "preact/hooks";

interface AsyncState<T> {
  value?: T;
  error?: string;
  loading: boolean;
}

/** The result of `load`, called again when `inputs` change. The old value stays while it loads. */
export function useAsync<T>(load: () => Promise<T> | undefined, inputs: unknown[]): AsyncState<T> {
  const [state, setState] = useState<AsyncState<T>>({ loading: true });
  useEffect(() => {
    let current = true;
    setState(({ value }) => ({ value, loading: true }));
    Promise.resolve(load()).then(
      (value) => current && setState({ value, loading: false }),
      (error: Error) =>
        current && setState(({ value }) => ({ value, error: error.message, loading: false })),
    );
    return () => void (current = false);
  }, inputs);
  return state;
}

/** `value`, once it has stopped changing for `ms`. */
export function useDebounced<T>(value: T, ms: number, initial = value): T {
  const [debounced, setDebounced] = useState(initial);
  useEffect(() => {
    const timer = setTimeout(() => setDebounced(value), ms);
    return () => clearTimeout(timer);
  }, [value, ms]);
  return debounced;
}

const listeners = new WeakMap<Element, (near: boolean) => void>();
const viewport = new IntersectionObserver(
  (entries) => entries.forEach((entry) => listeners.get(entry.target)?.(entry.isIntersecting)),
  { rootMargin: "800px 0px" },
);

/** Whether the element is on screen or about to be. */
export function useNearViewport(element: RefObject<Element | null>, initial: boolean): boolean {
  const [near, setNear] = useState(initial);
  useLayoutEffect(() => {
    const target = element.current!;
    listeners.set(target, setNear);
    viewport.observe(target);
    return () => viewport.unobserve(target);
  }, [element]);
  return near;
}
