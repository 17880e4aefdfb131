import { Download } from "lucide-preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import type { Display } from "../protocol.generated";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import type { Block } from "../state/output";
import { TableViewer } from "../table/TableViewer";
import { Button } from "../ui/Button";
import { download } from "../ui/download";
import { classes, plural } from "../ui/format";
import { Notice } from "../ui/Notice";
import { CellContext } from "../widgets/WidgetOutput";
import { Bundle } from "./Bundle";
import { Console } from "./Console";
import { Markdown } from "./Markdown";
import { Traceback } from "./Traceback";
import "./outputs.css";

/** Everything under a cell's source: console text, displays, an error, an `input()` prompt. */
export function CellOutputs({ cell }: { cell: Cell }) {
  const notebook = useNotebook();
  const { blocks, dropped } = cell.output.shown.value;
  const { status, error } = cell.view.value;
  const streamed = cell.streamed.value;
  const inputRequest = cell.inputRequest.value;
  if (!blocks.length && !error && !streamed && !inputRequest) return null;

  if (cell.outputHidden.value && !inputRequest) {
    return (
      <button class="outputs-hidden" onClick={() => (cell.outputHidden.value = false)}>
        Output hidden
      </button>
    );
  }
  const outdated = cell.output.superseded.value || status === "stale" || status === "idle";
  return (
    <CellContext.Provider value={cell}>
      <div class={classes("outputs", outdated && !streamed && !inputRequest && "outdated")}>
        {dropped > 0 && <p class="output-note">{plural(dropped, "earlier output")} not shown.</p>}
        {streamed?.notice && <Notice tone="info">{streamed.notice}</Notice>}
        {streamed ? (
          <Markdown text={streamed.text} />
        ) : (
          blocks.map((block, index) => drawBlock(cell, block, dropped + index))
        )}
        {error && <Failure cell={cell} />}
        {inputRequest && !notebook.readOnly && <InputPrompt cell={cell} {...inputRequest} />}
      </div>
    </CellContext.Provider>
  );
}

function drawBlock(cell: Cell, block: Block, position: number) {
  if (block.kind === "display") {
    return <DisplayOutput key={`display ${block.index}`} cell={cell} display={block.display} />;
  }
  const text = cell.output.result?.[block.kind];
  const downloadLink = text && (
    <button class="link" onClick={() => download(new Blob([text]), `${block.kind}.txt`)}>
      Download all
    </button>
  );
  return (
    <Console
      key={position}
      terminal={block.terminal}
      stream={block.kind}
      downloadLink={downloadLink}
    />
  );
}

function DisplayOutput({ cell, display }: { cell: Cell; display: Display }) {
  const { columns, artifact_uri } = display;
  if (!columns || !artifact_uri) return <Bundle bundle={display} />;
  return <TableViewer key={artifact_uri} cell={cell} uri={artifact_uri} display={display} />;
}

function Failure({ cell }: { cell: Cell }) {
  const { error, traceback, suggest_install: missing } = cell.view.value;
  const notebook = useNotebook();
  const install = () => {
    notebook.socket.send("dependency_add", { package: missing! });
    notebook.panel.value = "environment";
  };
  return (
    <div class="failure">
      <Traceback text={traceback ?? error!} />
      {missing && !notebook.readOnly && (
        <Button icon={Download} disabled={notebook.environmentBusy.value} onClick={install}>
          Install {missing}
        </Button>
      )}
    </div>
  );
}

/** The field that answers a call of `input()`. */
function InputPrompt({
  cell,
  prompt,
  password,
}: {
  cell: Cell;
  prompt: string;
  password: boolean;
}) {
  const notebook = useNotebook();
  const field = useRef<HTMLInputElement>(null);
  useLayoutEffect(() => field.current!.focus(), [prompt]);
  const answer = ({ key, isComposing }: KeyboardEvent) => {
    if (key !== "Enter" || isComposing) return;
    const value = field.current!.value;
    if (!notebook.socket.send("input_reply", { cell_id: cell.id, value })) return;
    cell.inputRequest.value = null;
    notebook.cells.focus(cell);
  };
  const shared = { ref: field, onKeyDown: answer, autocomplete: "off" };
  return (
    <label class="question">
      <span>{prompt || "Input"}</span>
      {password ? <input type="password" {...shared} /> : <input {...shared} />}
    </label>
  );
}
