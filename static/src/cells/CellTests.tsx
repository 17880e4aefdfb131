import { EditorView, keymap, placeholder } from "@codemirror/view";
import { useSignal } from "@preact/signals";
import { Check, Minus, Play, X } from "lucide-preact";
import { useEffect, useMemo, useRef } from "preact/hooks";
import { CodeEditor } from "../editor/CodeEditor";
import { kindOf } from "../editor/languages";
import { PlainText } from "../outputs/PlainText";
import type { TestResult } from "../protocol.generated";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { Button } from "../ui/Button";
import { Notice } from "../ui/Notice";
import { toastOnError } from "../ui/toasts";
import { waitFor } from "../state/waitFor";
import "./tests.css";

const ICONS = { passed: Check, failed: X, error: X, skipped: Minus };
const TYPING_PAUSE_MS = 1000;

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
  const { test_source, test_result: result } = cell.view.value;
  const text = useSignal(test_source);
  const unsaved = useRef({ pending: false, timer: 0 }).current;

  useEffect(() => {
    if (!unsaved.pending) text.value = test_source;
  }, [test_source]);

  async function save() {
    clearTimeout(unsaved.timer);
    const source = text.peek();
    if (unsaved.pending) await notebook.rest.put(`${cell.path}/tests`, { source });
    unsaved.pending = text.peek() !== source;
  }
  function edit(typed: string) {
    text.value = typed;
    clearTimeout(unsaved.timer);
    unsaved.pending = true;
    unsaved.timer = window.setTimeout(() => toastOnError(save()), TYPING_PAUSE_MS);
  }
  async function run() {
    cell.draft.save();
    await save();
    await waitFor(() => !cell.draft.dirty.value);
    notebook.socket.send("cell_run_tests", { cell_id: cell.id, test_source: text.peek() });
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
      <CodeEditor text={text} onEdit={edit} extensions={extensions} />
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
