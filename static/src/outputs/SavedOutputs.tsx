import { useContext, useMemo } from "preact/hooks";
import type { Display, SavedOutput, SavedOutputsReply } from "../protocol.generated";
import { HostContext } from "../sandbox/host";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import type { Block } from "../state/output";
import { consoleText } from "../state/terminal";
import { useAsync } from "../ui/hooks";
import { Notice } from "../ui/Notice";
import { Bundle } from "./Bundle";
import { Console } from "./Console";
import { groupBlocks } from "./groups";
import { Sandbox } from "./Sandbox";
import { blocksWithoutSource } from "./withoutSource";

/** What the notebook's file holds for a cell that has not run here. Nothing vouches for it. */
export function SavedOutputs({ cell, digest }: { cell: Cell; digest: string }) {
  const { rest, isApp } = useNotebook();
  const load = () => rest.get<SavedOutputsReply>(`${cell.path}/saved-outputs`);
  const { value, error } = useAsync(load, [cell, digest]);
  const blocks = useMemo(() => value?.outputs.map(blockOf) ?? [], [value]);
  // The file may be a stranger's, whose scripts must not get at the files beside it or a kernel.
  const loadHost = useContext(HostContext);
  const loadBareHost = useMemo(
    () => () => loadHost().then((host) => ({ ...host, files: undefined, kernel: undefined })),
    [loadHost],
  );
  if (!error && !value?.outputs.length) return null;
  return (
    <div class="outputs outdated saved">
      <p class="output-note">Saved in the file. Run the cell for a current result.</p>
      {error && <Notice tone="error">{error}</Notice>}
      <HostContext.Provider value={loadBareHost}>
        {groupBlocks(isApp ? blocksWithoutSource(blocks) : blocks).map(([block]) => {
          if (block.kind === "sandbox") return <Sandbox bundles={block.displays} />;
          if (block.kind === "display") return <Bundle bundle={block.display} />;
          return <Console terminal={block.terminal} stream={block.kind} />;
        })}
      </HostContext.Provider>
    </div>
  );
}

function blockOf(output: SavedOutput, index: number): Block {
  const { kind, text, data, metadata } = output;
  if (kind === "display") return { kind, index, display: { data, metadata } as Display };

  return { kind: kind === "stdout" ? kind : "stderr", terminal: consoleText(text) };
}
