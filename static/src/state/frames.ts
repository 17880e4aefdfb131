import { dequal } from "dequal";
import type { DagCell, ErrorPayload } from "../protocol.generated";
import { toast } from "../ui/toasts";
import type { Cell } from "./cell";
import type { Notebook } from "./notebook";

const MAX_NOTES = 20;

/** What each frame from the server does to the notebook's state. */
export function followFrames(notebook: Notebook): void {
  const forCell =
    <Payload extends { cell_id: string }>(apply: (cell: Cell, payload: Payload) => void) =>
    (payload: Payload) => {
      const cell = notebook.cell(payload.cell_id);
      if (cell) apply(cell, payload);
    };

  notebook.socket.listen({
    notebook_state: (state) => notebook.load(state),
    notebook_diagnostics: (found) => notebook.merge(found),
    presence: ({ principals, you }) => {
      const others = principals.filter(({ principal }) => principal !== you);
      if (!dequal(others, notebook.others.peek())) notebook.others.value = others;
    },
    agent_note: (note) => {
      notebook.notes.value = [...notebook.notes.peek(), note].slice(-MAX_NOTES);
    },
    error: (error) => routeError(notebook, error),

    dag_update: ({ edges, variant_groups, cells }) => {
      if (!dequal(edges, notebook.edges.peek())) notebook.edges.value = edges;
      if (!dequal(variant_groups, notebook.snapshot.peek()?.variant_groups)) {
        notebook.merge({ variant_groups });
      }
      if (!cells.map((outline) => applyOutline(notebook, outline)).every(Boolean)) notebook.sync();
    },

    cell_status: forCell((cell, { status, staleness_reasons, causality, remote_worker }) => {
      if (status !== "running") cell.endRun();
      else if (cell.status.peek() !== "running") cell.beginRun();
      const { test_result } = cell.view.peek();
      if (test_result && status !== "ready" && status !== "running") {
        cell.patch({ test_result: { ...test_result, stale: true } });
      }
      cell.patch({ status, staleness_reasons, causality, ...(remote_worker && { remote_worker }) });
    }),
    cell_restored: ({ cell: view }) => notebook.cell(view.id)?.replace(view),
    cell_console: forCell((cell, { stream, text }) => cell.output.write(stream, text)),
    cell_display: forCell((cell, { index, display }) => cell.output.display(index, display)),
    cell_clear: forCell((cell) => cell.output.clear()),
    cell_output: forCell((cell, report) => {
      const { stdout, stderr, displays, output_order: order } = report;
      const { cache_hit, duration_ms, volatile, artifact_uri, artifact_uris } = report;
      cell.output.replace({ stdout, stderr, displays: displays ?? [], order });
      cell.patch({ cache_hit, duration_ms, volatile, artifact_uri, artifact_uris });
      cell.patch({ error: null, traceback: null, remote_worker: report.remote_worker ?? null });
      cell.variables.value = report.outputs;
    }),
    cell_error: forCell((cell, failure) => {
      const { stdout, stderr, displays, output_order: order } = failure;
      const { error, traceback, duration_ms, suggest_install = null } = failure;
      cell.output.replace({ stdout, stderr, displays, order });
      cell.patch({ error, traceback, duration_ms, suggest_install, cache_hit: false });
    }),
    input_request: forCell((cell, request) => (cell.inputRequest.value = request)),

    cell_output_delta: forCell((cell, { kind, text, attempt }) => {
      const before = cell.streamed.peek() ?? { text: "", notice: null };
      cell.streamed.value = {
        delta: { ...before, text: before.text + text },
        notice: { ...before, notice: text },
        retry: { text: "", notice: `Attempt ${attempt}. ${text}` },
      }[kind];
    }),
    cell_iteration_progress: forCell((cell, { iteration, max_iter }) => {
      cell.progress.value = { label: "Pass", done: iteration + 1, total: max_iter };
    }),
    cell_variant_progress: forCell((cell, { variant, total, success }) => {
      const label = `Variant ${variant}${success ? "" : " failed"},`;
      // Variants run at once, so they finish in any order.
      cell.progress.value = { label, done: (cell.progress.peek()?.done ?? 0) + 1, total };
    }),
    cell_test_status: forCell((cell, { status }) => {
      cell.testsRunning.value = status === "running";
    }),
    cell_test_results: forCell((cell, test_result) => cell.patch({ test_result })),

    environment_job_started: (job) => notebook.merge(job),
    environment_job_progress: (job) => notebook.merge(job),
    environment_job_finished: ({
      environment,
      environment_job,
      environment_job_history,
      cells,
    }) => {
      notebook.merge({ environment, environment_job, environment_job_history, cells });
    },
  });
}

/** Answers false when the frame leaves something out that only a snapshot has. */
function applyOutline(notebook: Notebook, entry: DagCell): boolean {
  const { source, language, annotations, ...outline } = entry;
  const cell = notebook.cell(outline.id);
  if (!cell) return false;
  const edited = outline.source_hash !== cell.view.peek().source_hash;
  cell.patch({ ...outline, ...(language && { language }), ...(annotations && { annotations }) });
  if (source !== null) cell.draft.receive({ source, hash: outline.source_hash });
  else if (edited) return cell.draft.acknowledge(outline.source_hash);
  return true;
}

function routeError(notebook: Notebook, error: ErrorPayload): void {
  if (notebook.runs.requeue(error)) return;
  // A refusal such as a missing scope names no cell, and holds for every edit in flight.
  const concerned = error.cell_id ? [notebook.cell(error.cell_id)] : notebook.cells.peek();
  if (concerned.filter((cell) => cell?.draft.refuse(error)).length) return;
  notebook.runs.abandon();
  toast(error.error, { failed: true });
}
