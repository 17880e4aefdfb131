import { CircleAlert, Info, TriangleAlert } from "lucide-preact";
import type { ComponentChildren } from "preact";
import "./notice.css";

const ICONS = { info: Info, warn: TriangleAlert, error: CircleAlert };

interface Props {
  tone: keyof typeof ICONS;
  actions?: ComponentChildren;
  children: ComponentChildren;
}

export function Notice({ tone, actions, children }: Props) {
  const Icon = ICONS[tone];
  return (
    <div class={`notice ${tone}`} role={tone === "error" ? "alert" : "status"}>
      <Icon size={14} />
      <div class="notice-text">{children}</div>
      {actions && <div class="actions">{actions}</div>}
    </div>
  );
}
