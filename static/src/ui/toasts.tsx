import { signal } from "@preact/signals";
import { X } from "lucide-preact";
import { Button, IconButton } from "./Button";
import "./overlays.css";

interface Toast {
  text: string;
  failed?: boolean;
  action?: { label: string; run: () => unknown };
}

const toasts = signal<Toast[]>([]);

function dismiss(toast: Toast): void {
  toasts.value = toasts.value.filter((other) => other !== toast);
}

export function toast(text: string, options: Omit<Toast, "text"> = {}): void {
  const added = { text, ...options };
  toasts.value = [...toasts.value.filter((other) => other.text !== text).slice(-2), added];
  setTimeout(() => dismiss(added), options.failed || options.action ? 8000 : 3500);
}

/** Show a failure of `work` as a toast. For promises that no caller awaits. */
export function toastOnError(work: unknown): Promise<unknown> {
  return Promise.resolve(work).catch((error: Error) => toast(error.message, { failed: true }));
}

export function ToastHost() {
  return (
    <div class="toasts" aria-live="polite">
      {toasts.value.map((item) => (
        <div key={item.text} class="toast" role={item.failed ? "alert" : undefined}>
          <span>{item.text}</span>
          {item.action && (
            <Button
              onClick={() => {
                dismiss(item);
                item.action?.run();
              }}
            >
              {item.action.label}
            </Button>
          )}
          <IconButton icon={X} size={14} label="Dismiss" onClick={() => dismiss(item)} />
        </div>
      ))}
    </div>
  );
}
