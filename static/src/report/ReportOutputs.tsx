import type { ComponentChildren } from "preact";
import { useErrorBoundary, useMemo, useState } from "preact/hooks";
import { ControlList } from "../cells/Controls";
import { Bundle } from "../outputs/Bundle";
import { Console } from "../outputs/Console";
import { DownloadAll } from "../outputs/DownloadAll";
import { groupBlocks } from "../outputs/groups";
import { Sandbox } from "../outputs/Sandbox";
import { Traceback } from "../outputs/Traceback";
import type { Display } from "../protocol.generated";
import { CellIdContext } from "../sandbox/host";
import type { Block } from "../state/output";
import { consoleText } from "../state/terminal";
import { TablePreview } from "../table/TablePreview";
import { Notice } from "../ui/Notice";
import type { ReportCell, ReportOutput } from "./report";
import "../outputs/outputs.css";

/** What `CellOutputs` draws in the page, less all that needs a server. */
export function ReportOutputs({ cell: { id, outputs } }: { cell: ReportCell }) {
  const grouped = useMemo(() => groupBlocks(outputs.map(blockOf)), [outputs]);
  return (
    <CellIdContext.Provider value={id}>
      <div class="outputs">
        {grouped.map(([block, position]) => (
          <Guarded>
            {block.kind === "sandbox" ? (
              <Sandbox bundles={block.displays} />
            ) : (
              <InPage output={outputs[position]!} block={block} />
            )}
          </Guarded>
        ))}
      </div>
    </CellIdContext.Provider>
  );
}

/** Errors and controls become empty console blocks, which keep their place among the displays. */
function blockOf(output: ReportOutput, index: number): Block {
  if (output.kind === "display") return { kind: "display", index, display: output.display };
  const text = output.kind === "stdout" || output.kind === "stderr" ? output.text : "";
  return { kind: output.kind === "stdout" ? "stdout" : "stderr", terminal: consoleText(text) };
}

function InPage({ output, block }: { output: ReportOutput; block: Block }) {
  if (output.kind === "controls") {
    return (
      <fieldset disabled>
        <ControlList {...output.controls} choose={() => {}} revert={() => {}} />
      </fieldset>
    );
  }
  if (output.kind === "error") {
    return (
      <div class="failure">
        <Traceback text={output.text} />
      </div>
    );
  }
  if (block.kind === "display") {
    const { display } = block;
    return display.columns ? <Table display={display} /> : <Bundle bundle={display} />;
  }
  const text = "text" in output ? output.text : "";
  const link = <DownloadAll text={text} name={block.kind} />;
  return <Console terminal={block.terminal} stream={block.kind} downloadLink={link} />;
}

/** The file holds a table's first rows. The library's view may have more, or the last ones. */
function Table({ display }: { display: Display }) {
  const [isOriginal, setOriginal] = useState(false);
  const held = (display.formatted?.rows ?? (display.preview as unknown[] | null))?.length;
  if (held === undefined) return <Bundle bundle={display} />;
  return (
    <div>
      {isOriginal ? <Bundle bundle={display} /> : <TablePreview display={display} />}
      {held < (display.rows ?? 0) && (
        <p class="output-note">
          <button class="link" onClick={() => setOriginal(!isOriginal)}>
            {isOriginal ? "Show the first rows" : "Show the library's own view"}
          </button>
        </p>
      )}
    </div>
  );
}

/** A cell can publish any data, and one output that fails must not take the page with it. */
function Guarded({ children }: { children: ComponentChildren }) {
  const [fault] = useErrorBoundary();
  if (fault) return <Notice tone="error">This output could not be drawn: {String(fault)}</Notice>;
  return <>{children}</>;
}
