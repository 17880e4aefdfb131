import { useMemo } from "preact/hooks";
import type { SavedOutput, SavedOutputsReply } from "../protocol.generated";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { Terminal } from "../state/terminal";
import { useAsync } from "../ui/hooks";
import { Notice } from "../ui/Notice";
import { Bundle } from "./Bundle";
import { Console } from "./Console";

/** What the notebook's file holds for a cell that has not run here. Nothing vouches for it. */
export function SavedOutputs({ cell, digest }: { cell: Cell; digest: string }) {
  const { rest } = useNotebook();
  const load = () => rest.get<SavedOutputsReply>(`${cell.path}/saved-outputs`);
  const { value, error } = useAsync(load, [cell, digest]);
  if (!error && !value?.outputs.length) return null;
  return (
    <div class="outputs outdated saved">
      <p class="output-note">Saved in the file. Run the cell for a current result.</p>
      {error && <Notice tone="error">{error}</Notice>}
      {value?.outputs.map((output) =>
        output.kind === "display" ? <Bundle bundle={output} /> : <SavedText {...output} />,
      )}
    </div>
  );
}

function SavedText({ kind, text }: SavedOutput) {
  const terminal = useMemo(() => {
    const written = new Terminal();
    written.write(text);
    return written.text;
  }, [text]);
  return <Console terminal={terminal} stream={kind === "stdout" ? kind : "stderr"} />;
}
