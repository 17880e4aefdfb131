import { theme } from "../preferences";
import { sleep } from "../sleep";

const QUIET_MS = 250;
const PATIENCE_MS = 10_000;

/** When each sandboxed frame last told its height, which it first does once it has drawn. */
const resizedAt = new WeakMap<MessageEventSource, number>();
addEventListener("message", ({ source, data }) => {
  if (source && data?.name === "resize") resizedAt.set(source, performance.now());
});

addEventListener("keydown", (event) => {
  if (event.key !== "p" || !(event.ctrlKey || event.metaKey) || event.shiftKey) return;
  event.preventDefault();
  void printWhenDrawn();
});

/** Print in the light theme. Browsers put off a frame's drawing until it has been on the screen. */
export async function printWhenDrawn(): Promise<void> {
  const [chosen, position] = [theme.peek(), scrollY];
  theme.value = "light";
  await sleep(QUIET_MS);
  for (const frame of document.querySelectorAll<HTMLIFrameElement>("iframe:not(.embedded)")) {
    frame.scrollIntoView({ block: "center" });
    const shownAt = performance.now();
    const changedAt = () => Math.max(shownAt, resizedAt.get(frame.contentWindow!) ?? Infinity);
    const isDrawn = () =>
      performance.now() > Math.min(changedAt() + QUIET_MS, shownAt + PATIENCE_MS);
    while (!isDrawn()) await sleep(50);
  }
  await document.fonts.ready;
  document.documentElement.classList.add("drawn");
  scrollTo(0, position);
  addEventListener("afterprint", () => (theme.value = chosen), { once: true });
  print();
}
