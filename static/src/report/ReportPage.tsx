import { Printer } from "lucide-preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { highlight, Markdown } from "../outputs/Markdown";
import { IconButton } from "../ui/Button";
import { download } from "../ui/download";
import { Notice } from "../ui/Notice";
import { ThemeButton } from "../ui/ThemeButton";
import { printWhenDrawn } from "./printing";
import type { Report, ReportCell, Unpack } from "./report";
import { ReportOutputs } from "./ReportOutputs";
import "../editor/tokens.css";
import "./report.css";

export function ReportPage({ report, unpack }: { report: Report; unpack: Unpack }) {
  const saveLicences = async () => download((await unpack("report/licenses.md"))!, "licenses.md");
  return (
    <main class={report.hides_code ? "report without-code" : "report"}>
      <header>
        <h1>{report.name}</h1>
        <IconButton icon={Printer} label="Print, or save as PDF" onClick={printWhenDrawn} />
        <ThemeButton />
      </header>
      <div class="undrawn">
        <Notice tone="warn">
          Charts may be blank or cut in this copy. The page's own printer button draws them first.
        </Notice>
      </div>
      {report.cells.map((cell) => (
        <CellSection cell={cell} />
      ))}
      <footer>
        <button class="link" onClick={saveLicences}>
          Licences of this page's code
        </button>
      </footer>
    </main>
  );
}

function CellSection({ cell }: { cell: ReportCell }) {
  const { id, language, label, source, caveat, outputs, notes } = cell;
  const isProse = language === "markdown";
  return (
    <section class={isProse ? "report-prose" : "report-cell"} data-cell-id={id}>
      {isProse && <Markdown text={source} />}
      {!isProse && source.trim() && <Source {...{ language, label, source }} />}
      {caveat && <Notice tone="warn">{caveat}</Notice>}
      {outputs.length > 0 && <ReportOutputs cell={cell} />}
      {notes.map((note) => (
        <Notice tone="warn">{note}</Notice>
      ))}
    </section>
  );
}

function Source({ language, label, source }: Pick<ReportCell, "language" | "label" | "source">) {
  const code = useRef<HTMLElement>(null);
  useLayoutEffect(() => {
    code.current!.textContent = source.trimEnd();
    highlight(code.current!);
  }, [source]);
  return (
    <pre class="report-source">
      {label && <small>{label}</small>}
      <code ref={code} data-language={language} />
    </pre>
  );
}
