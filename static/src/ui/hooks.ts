import type { RefObject } from "preact";
import { useEffect, useLayoutEffect, useState } from "preact/hooks";

interface Loaded<T> {
  value?: T;
  error?: string;
  loading: boolean;
}

/** The latest answer of `load`. The one before it stays in view meanwhile; late ones are dropped. */
export function useLoaded<T>(load: () => Promise<T> | undefined, inputs: unknown[]): Loaded<T> {
  const [state, setState] = useState<Loaded<T>>({ loading: true });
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
export function useSettled<T>(value: T, ms: number): T {
  const [settled, setSettled] = useState(value);
  useEffect(() => {
    const timer = setTimeout(() => setSettled(value), ms);
    return () => clearTimeout(timer);
  }, [value, ms]);
  return settled;
}

const watchers = new WeakMap<Element, (near: boolean) => void>();
const viewport = new IntersectionObserver(
  (entries) => entries.forEach((entry) => watchers.get(entry.target)?.(entry.isIntersecting)),
  { rootMargin: "800px 0px" },
);

/** Whether the element is on screen or about to be. */
export function useNearViewport(element: RefObject<Element | null>, initial: boolean): boolean {
  const [near, setNear] = useState(initial);
  useLayoutEffect(() => {
    const target = element.current!;
    watchers.set(target, setNear);
    viewport.observe(target);
    return () => viewport.unobserve(target);
  }, [element]);
  return near;
}
