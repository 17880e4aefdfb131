import { X } from "lucide-preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { useNotebook } from "../state/notebook";
import { IconButton } from "../ui/Button";
import { moveFocus } from "../ui/focus";
import { isComposed } from "../ui/keys";
import { PANELS, type Panel } from "./registry";
import "./panels.css";

/** The rail of panel buttons, and the one panel that is open. */
export function SidePanel() {
  const { panel } = useNotebook();
  const open = PANELS.find(({ id }) => id === panel.value);
  return (
    <>
      <nav
        class="rail"
        aria-label="Panels"
        onKeyDown={(event) => moveFocus(event, "ArrowUp", "ArrowDown")}
      >
        {PANELS.map(({ id, title, icon, startsGroup }) => (
          <IconButton
            icon={icon}
            size={17}
            label={title}
            data-starts-group={startsGroup}
            aria-pressed={id === open?.id}
            onClick={() => (panel.value = id === open?.id ? null : id)}
          />
        ))}
      </nav>
      {open && <OpenPanel key={open.id} {...open} />}
    </>
  );
}

function OpenPanel({ title, Content }: Panel) {
  const notebook = useNotebook();
  const element = useRef<HTMLElement>(null);
  useLayoutEffect(
    () => (element.current!.querySelector("textarea") ?? element.current!).focus(),
    [],
  );
  const close = () => {
    notebook.panel.value = null;
    notebook.cells.focus(notebook.cells.selected.peek() ?? undefined);
  };
  return (
    <aside
      ref={element}
      class="panel"
      aria-label={title}
      tabIndex={-1}
      onKeyDown={(event) => event.key === "Escape" && !isComposed(event) && close()}
    >
      <header>
        <h2>{title}</h2>
        <IconButton icon={X} label="Close panel" onClick={close} />
      </header>
      <div class="panel-body">
        <Content />
      </div>
    </aside>
  );
}
