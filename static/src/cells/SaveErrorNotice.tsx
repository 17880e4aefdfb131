import type { Cell } from "../state/cell";
import type { Draft } from "../state/draft";
import { contentOf } from "../state/structure";
import { useNotebook } from "../state/notebook";
import { Button } from "../ui/Button";
import { Comparison } from "../ui/Comparison";
import { Notice } from "../ui/Notice";
import { toast, toastOnError } from "../ui/toasts";

/** Why a cell's edit is not saved, with the actions that resolve it. */
export function SaveErrorNotice({ cell, draft = cell.draft }: { cell: Cell; draft?: Draft }) {
  const saveError = draft.saveError.value;
  if (!saveError) return null;
  if (saveError.kind === "conflict")
    return <Conflict cell={cell} draft={draft} theirs={saveError.theirs.source} />;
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

function Conflict({ cell, draft, theirs }: { cell: Cell; draft: Draft; theirs: string }) {
  const { structure, unsent } = useNotebook();
  const mine = draft.text.value;
  const resolve = (winner: "mine" | "theirs") => unsent.resolveConflict(cell, draft, winner);

  async function takeTheirs() {
    await resolve("theirs");
    toast("Your version is in History", { action: { label: "Undo", run: () => draft.edit(mine) } });
  }
  async function keepBoth() {
    await structure.add(contentOf(cell), { after: cell });
    await resolve("theirs");
  }

  const actions = (
    <>
      <Button onClick={() => toastOnError(resolve("mine"))}>Keep mine</Button>
      <Button onClick={() => toastOnError(takeTheirs())}>Use theirs</Button>
      {draft === cell.draft && <Button onClick={() => toastOnError(keepBoth())}>Keep both</Button>}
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
