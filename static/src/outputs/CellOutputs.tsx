import type { Display } from "../protocol.generated";
import { CellIdContext } from "../sandbox/host";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import type { Block } from "../state/output";
import { TableViewer } from "../table/TableViewer";
import { classes, plural } from "../ui/format";
import { Notice } from "../ui/Notice";
import { Bundle } from "./Bundle";
import { Console } from "./Console";
import { DownloadAll } from "./DownloadAll";
import { Failure, Stopped } from "./Failure";
import { groupBlocks, type SandboxGroup } from "./groups";
import { InputPrompt } from "./InputPrompt";
import { Markdown } from "./Markdown";
import { SavedOutputs } from "./SavedOutputs";
import { Sandbox } from "./Sandbox";
import { blocksWithoutSource } from "./withoutSource";
import "./outputs.css";

/** Everything under a cell's source: console text, displays, an error, an `input()` prompt. */
export function CellOutputs({ cell }: { cell: Cell }) {
  const notebook = useNotebook();
  const { blocks: all, dropped } = cell.output.shown.value;
  const blocks = notebook.isApp ? blocksWithoutSource(all) : all;
  const { status, error, interruption, saved_outputs: saved } = cell.view.value;
  const streamed = cell.streamed.value;
  const inputRequest = cell.inputRequest.value;
  const isEmpty = !blocks.length && !error && !interruption && !streamed && !inputRequest;
  const showsSaved = isEmpty && saved && status !== "ready";
  if (isEmpty && !showsSaved) return null;

  if (cell.outputHidden.value && !inputRequest) {
    return (
      <button class="outputs-hidden" onClick={() => (cell.outputHidden.value = false)}>
        Output hidden
      </button>
    );
  }
  if (showsSaved) return <SavedOutputs cell={cell} digest={saved} />;
  const outdated =
    cell.output.superseded.value || status === "stale" || (status === "idle" && !interruption);
  return (
    <CellIdContext.Provider value={cell.id}>
      <div class={classes("outputs", outdated && !streamed && !inputRequest && "outdated")}>
        {dropped > 0 && <p class="output-note">{plural(dropped, "earlier output")} not shown.</p>}
        {streamed?.notice && <Notice tone="info">{streamed.notice}</Notice>}
        {streamed ? (
          <Markdown text={streamed.text} />
        ) : (
          groupBlocks(blocks).map(([block, index]) => drawBlock(cell, block, dropped + index))
        )}
        {interruption ? (
          <Stopped cell={cell} {...interruption} />
        ) : (
          error && <Failure cell={cell} />
        )}
        {inputRequest && (notebook.isApp || !notebook.readOnly) && (
          <InputPrompt cell={cell} {...inputRequest} />
        )}
      </div>
    </CellIdContext.Provider>
  );
}

function drawBlock(cell: Cell, block: Block | SandboxGroup, position: number) {
  if (block.kind === "sandbox")
    return <Sandbox key={`sandbox ${position}`} bundles={block.displays} />;
  if (block.kind === "display") {
    return <DisplayOutput key={`display ${block.index}`} cell={cell} {...block} />;
  }
  const text = cell.output.result?.[block.kind];
  const downloadLink = text && <DownloadAll text={text} name={block.kind} />;
  return (
    <Console
      key={position}
      terminal={block.terminal}
      stream={block.kind}
      downloadLink={downloadLink}
    />
  );
}

function DisplayOutput({ cell, index, display }: { cell: Cell; index: number; display: Display }) {
  const { columns, artifact_uri } = display;
  if (!columns || !artifact_uri) return <Bundle bundle={display} />;
  return (
    <TableViewer cell={cell} uri={artifact_uri} display={display} view={cell.tableView(index)} />
  );
}
