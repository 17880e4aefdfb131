import type { LucideIcon } from "lucide-preact";
import type { ButtonHTMLAttributes } from "preact";
import { classes } from "./format";
import "./button.css";

type Props = ButtonHTMLAttributes<HTMLButtonElement> & {
  icon?: LucideIcon;
  tone?: "primary" | "danger" | "quiet";
};

/** For a button that takes another's place when that is clicked: a double click must not do both. */
export function singleClick(act: () => unknown) {
  return ({ detail }: MouseEvent) => void (detail <= 1 && act());
}

export function Button({ icon: Icon, tone, children, ...rest }: Props) {
  return (
    <button type="button" class={classes("button", tone)} {...rest}>
      {Icon && <Icon size={14} />}
      {children}
    </button>
  );
}

export function IconButton({
  icon: Icon,
  label,
  size = 16,
  ...rest
}: Props & { icon: LucideIcon; label: string; size?: number }) {
  return (
    <button type="button" class="icon-button" aria-label={label} title={label} {...rest}>
      <Icon size={size} strokeWidth={1.8} />
    </button>
  );
}
