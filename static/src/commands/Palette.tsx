import { useState } from "preact/hooks";
import type { Notebook } from "../state/notebook";
import { closeDialog, Dialog } from "../ui/dialogs";
import { isComposed } from "../ui/keys";
import type { MenuItem } from "../ui/Menu";
import "./commands.css";

const MAX_CELLS = 30;

/** The command palette: commands that match the query, then cells whose source contains it. */
export function Palette({ notebook, commands }: { notebook: Notebook; commands: MenuItem[] }) {
  const [query, setQuery] = useState("");
  const [index, setIndex] = useState(0);
  const wanted = query.trim().toLowerCase();
  const items = [
    ...commands.filter(({ label }) =>
      wanted.split(" ").every((w) => label.toLowerCase().includes(w)),
    ),
    ...(wanted ? cellsWith(notebook, wanted) : []),
  ];

  function choose(item: MenuItem | undefined) {
    if (!item) return;
    closeDialog();
    item.run();
  }

  function onKeyDown(event: KeyboardEvent) {
    const step = { ArrowDown: 1, ArrowUp: items.length - 1 }[event.key];
    if (isComposed(event) || (step === undefined && event.key !== "Enter")) return;
    event.preventDefault();
    if (step === undefined) choose(items[index]);
    else setIndex((index + step) % items.length || 0);
  }

  return (
    <Dialog title="Find a command or cell" variant="palette">
      <input
        role="combobox"
        aria-label="Command or text"
        aria-expanded="true"
        aria-controls="palette-items"
        aria-activedescendant={`palette-item-${index}`}
        placeholder="Type a command, or text from a cell"
        onKeyDown={onKeyDown}
        onInput={(event) => {
          setQuery(event.currentTarget.value);
          setIndex(0);
        }}
      />
      <div id="palette-items" role="listbox">
        {items.map((item, at) => (
          <div
            id={`palette-item-${at}`}
            class="menu-item"
            role="option"
            aria-selected={at === index}
            ref={(row) => void (at === index && row?.scrollIntoView({ block: "nearest" }))}
            onClick={() => choose(item)}
          >
            <span class="clipped">{item.label}</span>
            {item.hint && <kbd>{item.hint}</kbd>}
          </div>
        ))}
        {!items.length && <p class="empty">Nothing matches.</p>}
      </div>
    </Dialog>
  );
}

function cellsWith(notebook: Notebook, wanted: string): MenuItem[] {
  const found = notebook.cells.active.peek().flatMap((cell) => {
    const lines = cell.draft.text.peek().split("\n");
    const at = lines.findIndex((line) => line.toLowerCase().includes(wanted));
    if (at < 0) return [];
    const run = () => notebook.cells.focus(cell, { line: at + 1 });
    return { label: lines[at]!.trim().slice(0, 200), hint: cell.label.peek(), run };
  });
  return found.slice(0, MAX_CELLS);
}
