import type { Cell } from "../state/cell";
import { Button } from "../ui/Button";
import { Comparison } from "../ui/Comparison";
import { Notice } from "../ui/Notice";
import { report, toast } from "../ui/toasts";

/** Why the typing in a cell is not saved, and the ways out. */
export function Obstacle({ cell }: { cell: Cell }) {
  const { draft } = cell;
  const obstacle = draft.obstacle.value;
  if (!obstacle) return null;
  if (obstacle.kind === "conflict") return <Conflict cell={cell} theirs={obstacle.theirs.source} />;
  if (obstacle.kind === "locked") {
    return (
      <Notice tone="warn" actions={<Button onClick={() => draft.save(true)}>Take over</Button>}>
        {obstacle.by} is editing this cell, so your change is waiting.
      </Notice>
    );
  }
  return (
    <Notice tone="error" actions={<Button onClick={() => draft.save()}>Try again</Button>}>
      Not saved: {obstacle.message}
    </Notice>
  );
}

function Conflict({ cell, theirs }: { cell: Cell; theirs: string }) {
  const { draft, notebook } = cell;
  const mine = draft.text.value;

  function takeTheirs() {
    draft.resolve(theirs);
    toast("Your version was set aside", { action: { label: "Undo", run: () => draft.edit(mine) } });
  }
  async function keepBoth() {
    await notebook.structure.add({ language: cell.language.peek(), source: mine }, { after: cell });
    draft.resolve(theirs);
  }

  const actions = (
    <>
      <Button onClick={() => draft.resolve(mine)}>Keep mine</Button>
      <Button onClick={takeTheirs}>Use theirs</Button>
      <Button onClick={() => report(keepBoth())}>Keep both</Button>
    </>
  );
  return (
    <div class="conflict">
      <Notice tone="warn" actions={actions}>
        This cell was changed elsewhere while you were editing it.
      </Notice>
      <Comparison left={{ title: "Theirs", text: theirs }} right={{ title: "Mine", text: mine }} />
    </div>
  );
}
