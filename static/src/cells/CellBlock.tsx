import { Plus } from "lucide-preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { CellEditor } from "../editor/CellEditor";
import { kindOf } from "../editor/languages";
import { CellOutputs } from "../outputs/CellOutputs";
import { Markdown } from "../outputs/Markdown";
import type { Cell } from "../state/cell";
import { IconButton } from "../ui/Button";
import { classes } from "../ui/format";
import { useNearViewport } from "../ui/hooks";
import { report } from "../ui/toasts";
import { CellHeader, RunButton } from "./CellHeader";
import { CellNotices } from "./CellNotices";
import { CellTests } from "./CellTests";
import { Controls } from "./Controls";
import { dropTarget } from "./dragging";
import { Obstacle } from "./Obstacle";

/**
 * A cell in the column. Until it has come near the screen it is only its text, which the browser's
 * search still finds. Its outputs then stay, but its editor exists only while it is near.
 */
export function CellBlock({ cell, eager }: { cell: Cell; eager: boolean }) {
  const { notebook } = cell;
  const element = useRef<HTMLElement>(null);
  const selected = cell.selected.value;
  const near = useNearViewport(element, eager) || selected;
  const seen = useRef(false);
  seen.current ||= near;

  const caret = cell.caret.value;
  useLayoutEffect(() => {
    if (caret !== "cell") return;
    cell.caret.value = null;
    const block = element.current!;
    block.focus({ preventScroll: true });
    const fits = block.offsetHeight < innerHeight - 120;
    const { top } = block.getBoundingClientRect();
    if (fits || top < 0 || top > innerHeight - 120) {
      block.scrollIntoView({ block: fits ? "nearest" : "start" });
    }
  }, [caret]);

  const language = cell.language.value;
  const insertAbove = () =>
    report(notebook.structure.add({ language: "python" }, { before: cell }));
  return (
    <section
      ref={element}
      class={classes("cell", seen.current ? "seen" : "unseen", selected && "selected")}
      data-cell-id={cell.id}
      data-language={language}
      data-status={cell.status}
      aria-label={`${kindOf(language).name} cell`}
      tabIndex={seen.current ? 0 : -1}
      onFocusIn={() => (notebook.selected.value = cell)}
      {...dropTarget(cell)}
    >
      {seen.current ? (
        <>
          <div class="cell-insert">
            <IconButton
              icon={Plus}
              size={14}
              label="Add a cell here"
              tabIndex={-1}
              onClick={insertAbove}
            />
          </div>
          <CellHeader cell={cell} />
          {language === "markdown" ? (
            <Prose cell={cell} near={near} />
          ) : (
            <Code cell={cell} near={near} />
          )}
        </>
      ) : (
        <SourceText cell={cell} />
      )}
    </section>
  );
}

interface Props {
  cell: Cell;
  near: boolean;
}

function SourceText({ cell }: { cell: Cell }) {
  return <pre class="source-text">{cell.draft.text}</pre>;
}

function Source({ cell, near }: Props) {
  return (
    <>
      <div class="cell-source">
        {near ? <CellEditor cell={cell} /> : <SourceText cell={cell} />}
      </div>
      <Obstacle cell={cell} />
    </>
  );
}

function Code({ cell, near }: Props) {
  return (
    <div class="cell-card">
      <RunButton cell={cell} />
      <Source cell={cell} near={near} />
      <CellNotices cell={cell} />
      {cell.language.value === "widget" ? <Controls cell={cell} /> : <CellOutputs cell={cell} />}
      {cell.testsOpen.value && <CellTests cell={cell} />}
    </div>
  );
}

/** Rendered Markdown, which is also the preview while its source is open. */
function Prose({ cell, near }: Props) {
  const text = cell.draft.text.value;
  const editing = cell.editingProse.value || cell.draft.obstacle.value !== null;
  return (
    <div class={editing ? "cell-card" : "cell-plain"}>
      {editing && <Source cell={cell} near={near} />}
      {(text.trim() || !editing) && (
        <div class="cell-prose" onDblClick={() => cell.notebook.focus(cell, "editor")}>
          {text.trim() ? <Markdown text={text} /> : <p class="muted">Double-click to write.</p>}
        </div>
      )}
    </div>
  );
}
