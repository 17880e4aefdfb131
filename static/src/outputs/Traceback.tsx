import Anser from "anser";
import { useContext } from "preact/hooks";
import { NotebookContext } from "../state/notebook";
import { Ansi } from "./Ansi";

const FRAME = /^(\s*File )"?cells\/(.+?)"?(?::|, line )(\d+)(.*)$/;

/** IPython's traceback, with each frame in a cell as a link to its line. */
export function Traceback({ text }: { text: string }) {
  const notebook = useContext(NotebookContext); // A report has none.
  const lines = text.replace(/^.*-{20,}.*\n/, "").split("\n");
  return (
    <pre class="console traceback">
      {lines.map((line) => {
        const [, lead, file, number, rest] = FRAME.exec(Anser.ansiToText(line)) ?? [];
        const cell = file && notebook?.cells.all.value.find((one) => one.view.peek().file === file);
        if (!cell || !notebook || notebook.readOnly) return <Ansi text={`${line}\n`} />;
        return (
          <>
            {lead}
            <button
              class="link"
              onClick={() => notebook.cells.focus(cell, { line: Number(number) })}
            >
              {cell.view.peek().location}:{number}
            </button>
            {`${rest}\n`}
          </>
        );
      })}
    </pre>
  );
}
