let lastActionAt = 0;

for (const type of ["input", "pointerdown"]) {
  addEventListener(type, () => (lastActionAt = Date.now()), { capture: true });
}

/** Whether the user has typed or clicked in this page after `time`. */
export function hasActedSince(time: number): boolean {
  return lastActionAt > time;
}
