import { useSignal } from "@preact/signals";
import type { LucideIcon } from "lucide-preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { IconButton } from "./Button";
import { classes } from "./format";
import { moveFocus } from "./focus";
import "./overlays.css";

export interface MenuItem {
  label: string;
  hint?: string;
  danger?: boolean;
  run: () => unknown;
}

/** Each inner list is a group. It is a function so that closed menus cost nothing. */
type Groups = () => MenuItem[][];

export function Menu({ icon, label, groups }: { icon: LucideIcon; label: string; groups: Groups }) {
  const anchor = useSignal<HTMLElement | null>(null);
  return (
    <>
      <IconButton
        icon={icon}
        label={label}
        aria-haspopup="menu"
        aria-expanded={anchor.value !== null}
        onClick={(event) => (anchor.value = anchor.value ? null : event.currentTarget)}
      />
      {anchor.value && (
        <OpenMenu anchor={anchor.value} groups={groups} onClose={() => (anchor.value = null)} />
      )}
    </>
  );
}

function OpenMenu(props: { anchor: HTMLElement; groups: Groups; onClose: () => void }) {
  const { anchor, groups, onClose } = props;
  const element = useRef<HTMLDivElement>(null);

  useLayoutEffect(() => {
    const menu = element.current!;
    menu.showPopover();
    const { bottom, right } = anchor.getBoundingClientRect();
    menu.style.top = `${Math.max(8, Math.min(bottom + 4, innerHeight - menu.offsetHeight - 8))}px`;
    menu.style.left = `${Math.max(8, right - menu.offsetWidth)}px`;
    menu.querySelector("button")?.focus();
  }, [anchor]);

  const close = () => {
    anchor.focus();
    onClose();
  };
  return (
    <div
      ref={element}
      class="menu"
      role="menu"
      popover="manual"
      tabIndex={-1}
      onFocusOut={({ relatedTarget: next, currentTarget: menu }) => {
        if (next !== anchor && !menu.contains(next as Node | null)) onClose();
      }}
      onKeyDown={(event) => {
        event.stopPropagation();
        if (event.key === "Escape") close();
        else moveFocus(event, "ArrowUp", "ArrowDown");
      }}
    >
      {groups()
        .filter((items) => items.length)
        .map((items) => (
          <div role="group">
            {items.map((item) => (
              <button
                role="menuitem"
                class={classes("menu-item", item.danger && "danger")}
                onClick={() => {
                  close();
                  item.run();
                }}
              >
                {item.label}
                {item.hint && <kbd aria-hidden="true">{item.hint}</kbd>}
              </button>
            ))}
          </div>
        ))}
    </div>
  );
}
