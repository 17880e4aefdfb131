import { effect } from "@preact/signals";

const TIMEOUT_MS = 10_000;

/** Resolves with the first truthy value of `read`, which is tried again as its signals change. */
export async function waitFor<T>(read: () => T): Promise<NonNullable<T>> {
  let stop = () => {};
  let timer = 0;
  try {
    return await new Promise((resolve, reject) => {
      timer = window.setTimeout(reject, TIMEOUT_MS, new Error("The server did not answer."));
      stop = effect(() => {
        const value = read();
        if (value) resolve(value);
      });
    });
  } finally {
    stop();
    clearTimeout(timer);
  }
}
