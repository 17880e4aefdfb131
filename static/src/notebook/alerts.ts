import { signal, useSignal, useSignalEffect } from "@preact/signals";
import { useEffect, useRef } from "preact/hooks";
import type { Notebook } from "../state/notebook";
import { hasActedSince } from "../ui/activity";
import { duration } from "../ui/format";

/** A shorter run ends while its user is still watching. */
export const LONG_RUN_MS = 10_000;
export const OUTCOMES = { ok: "Finished", failed: "Failed", stopped: "Stopped" };
const MARKS = { ok: "✓", failed: "✗", stopped: "■" };

/** Browsers offer notifications only to pages on HTTPS or on this machine. */
export const notifications = signal("Notification" in window ? Notification.permission : "denied");

export async function allowNotifications(): Promise<void> {
  notifications.value = await Notification.requestPermission();
}

/** Keep the tab's title up to date, and tell a user who is away when a long run is over. */
export function useRunAlerts({ runs, cells, snapshot }: Notebook): void {
  const news = useSignal("");
  const began = useRef<number | null>(null);

  useSignalEffect(() => {
    if (runs.busy.value) {
      const running = cells.all.peek().find(({ status }) => status.peek() === "running");
      began.current ??= running?.startedAt ?? Date.now();
      news.value = "";
      return;
    }
    const took = Date.now() - (began.current ?? Date.now());
    began.current = null;
    if (took < LONG_RUN_MS) return;
    if (document.hasFocus() && hasActedSince(Date.now() - LONG_RUN_MS)) return;
    const outcome = OUTCOMES[runs.lastOutcome];
    news.value = `${MARKS[runs.lastOutcome]} ${outcome} · `;
    if (notifications.peek() !== "granted") return;
    const body = `${outcome} after ${duration(took)}.`;
    new Notification(snapshot.peek()?.name ?? "Strata", { body }).onclick = () => window.focus();
  });

  useEffect(() => {
    const listening = new AbortController();
    for (const type of ["focus", "pointerdown", "keydown"]) {
      addEventListener(type, () => (news.value = ""), { signal: listening.signal });
    }
    return () => listening.abort();
  }, [news]);

  useSignalEffect(() => {
    const name = snapshot.value?.name;
    document.title = `${runs.busy.value ? "● " : news.value}${name ? `${name} · ` : ""}Strata`;
  });
}
