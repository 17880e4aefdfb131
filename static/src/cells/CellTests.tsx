import { EditorView, keymap, placeholder } from "@codemirror/view";
import { Check, Minus, Play, X } from "lucide-preact";
import { useMemo } from "preact/hooks";
import { CodeEditor } from "../editor/CodeEditor";
import { kindOf } from "../editor/languages";
import { PlainText } from "../outputs/PlainText";
import type { TestResult } from "../protocol.generated";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { Button } from "../ui/Button";
import { Notice } from "../ui/Notice";
import { toastOnError } from "../ui/toasts";
import { SaveErrorNotice } from "./SaveErrorNotice";
import "./tests.css";

const ICONS = { passed: Check, failed: X, error: X, skipped: Minus };

export function testSummary(result: TestResult | null): { text: string; tone: string } {
  if (!result || result.pytest_unavailable) return { text: "tests", tone: "" };
  const failures = result.failed + result.errored;
  const text = failures ? `${failures} failed` : `${result.passed} passed`;
  if (result.stale) return { text: `${text}, stale`, tone: "" };
  return { text, tone: failures ? "failed" : "passed" };
}

/** A cell's pytest file, and how its last run went. */
export function CellTests({ cell }: { cell: Cell }) {
  const notebook = useNotebook();
  const result = cell.view.value.test_result;
  const { text } = cell.tests;

  async function run() {
    if (!(await notebook.unsent.flush([cell])))
      throw new Error("Not run, as the cell is not saved.");
    notebook.socket.send("cell_run_tests", {
      cell_id: cell.id,
      test_source: text.peek(),
      background: true,
    });
  }

  const extensions = useMemo(
    () => [
      kindOf("python").grammar!,
      placeholder("def test_total(cell):\n    assert cell.total > 0"),
      EditorView.contentAttributes.of({ "aria-label": "Tests" }),
      keymap.of(
        ["Mod-Enter", "Shift-Enter"].map((key) => ({ key, run: () => !!toastOnError(run()) })),
      ),
    ],
    [cell],
  );
  return (
    <div class="tests">
      <header>
        <h3>Tests</h3>
        <Button icon={Play} aria-busy={cell.testsRunning.value} onClick={() => toastOnError(run())}>
          Run tests
        </Button>
      </header>
      <CodeEditor text={text} onEdit={(typed) => cell.tests.edit(typed)} extensions={extensions} />
      <SaveErrorNotice cell={cell} draft={cell.tests} />
      {result?.pytest_unavailable && (
        <Notice tone="warn">pytest is not in this notebook's environment. Add it there.</Notice>
      )}
      {result && result.tests.length > 0 && (
        <ul class={result.stale ? "outdated" : undefined}>
          {result.tests.map(({ name, outcome, message }) => {
            const Icon = ICONS[outcome];
            return (
              <li class={outcome}>
                <Icon size={14} aria-label={outcome} />
                <code>{name}</code>
                {message && <PlainText text={message} />}
              </li>
            );
          })}
        </ul>
      )}
    </div>
  );
}
