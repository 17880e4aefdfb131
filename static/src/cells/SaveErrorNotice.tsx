import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { Button } from "../ui/Button";
import { Comparison } from "../ui/Comparison";
import { Notice } from "../ui/Notice";
import { toast, toastOnError } from "../ui/toasts";

/** Why a cell's edit is not saved, with the actions that resolve it. */
export function SaveErrorNotice({ cell }: { cell: Cell }) {
  const { draft } = cell;
  const saveError = draft.saveError.value;
  if (!saveError) return null;
  if (saveError.kind === "conflict")
    return <Conflict cell={cell} theirs={saveError.theirs.source} />;
  if (saveError.kind === "locked") {
    return (
      <Notice tone="warn" actions={<Button onClick={() => draft.save(true)}>Take over</Button>}>
        {saveError.by} is editing this cell, so your change is waiting.
      </Notice>
    );
  }
  return (
    <Notice tone="error" actions={<Button onClick={() => draft.save()}>Try again</Button>}>
      Not saved: {saveError.message}
    </Notice>
  );
}

function Conflict({ cell, theirs }: { cell: Cell; theirs: string }) {
  const notebook = useNotebook();
  const { draft } = cell;
  const mine = draft.text.value;

  function takeTheirs() {
    draft.resolveConflict(theirs);
    toast("Your version was set aside", { action: { label: "Undo", run: () => draft.edit(mine) } });
  }
  async function keepBoth() {
    await notebook.structure.add({ language: cell.language.peek(), source: mine }, { after: cell });
    draft.resolveConflict(theirs);
  }

  const actions = (
    <>
      <Button onClick={() => draft.resolveConflict(mine)}>Keep mine</Button>
      <Button onClick={takeTheirs}>Use theirs</Button>
      <Button onClick={() => toastOnError(keepBoth())}>Keep both</Button>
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
