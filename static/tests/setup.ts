// The few browser globals that the state uses, and a clock that only the tests move.
import { afterEach, beforeEach, vi } from "vitest";

vi.mock("../src/ui/toasts", () => ({ toast: vi.fn(), toastOnError: vi.fn() }));
vi.mock("../src/router", () => ({ linkTo: vi.fn() }));
vi.stubGlobal("window", globalThis);
vi.stubGlobal("document", { baseURI: "http://127.0.0.1/", documentElement: { dataset: {} } });

beforeEach(() => {
  vi.useFakeTimers();
  const items = new Map<string, string>();
  vi.stubGlobal("sessionStorage", {
    getItem: (key: string) => items.get(key) ?? null,
    setItem: (key: string, value: string) => items.set(key, value),
    removeItem: (key: string) => items.delete(key),
  });
  const page = new EventTarget();
  for (const method of ["addEventListener", "removeEventListener", "dispatchEvent"] as const) {
    vi.stubGlobal(method, page[method].bind(page));
  }
});

afterEach(() => void vi.clearAllTimers());
