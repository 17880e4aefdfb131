import { expect, test } from "vitest";
import { toast } from "../src/ui/toasts";
import { cellView, openNotebook, type FakeServer } from "./server";

const execute = (cell_id: string) => ["cell_execute", { cell_id }];

test.each([
  [true, [execute("b")]],
  [false, []],
])("a queued cell runs once, if the run before it succeeds: %s", async (success, next) => {
  const { server, notebook, cell } = await openNotebook();
  for (const id of "abb") notebook.runs.runCell(cell(id));
  server.emit("run_started", { cell_ids: ["a"] });
  expect(server.takeFrames()).toEqual([execute("a")]);
  expect([...notebook.runs.waiting.value]).toEqual(["a", "b"]);
  server.emit("run_finished", { success });
  expect([server.takeFrames(), notebook.runs.busy.value]).toEqual([next, false]);
});

test.each([
  ["blank", cellView("a", " \n")],
  ["Markdown", { ...cellView("a"), language: "markdown" }],
])("a %s cell is not run", async (_, view) => {
  const { server, notebook, cell } = await openNotebook([view]);
  notebook.runs.runCell(cell("a"));
  expect([server.takeFrames(), notebook.runs.idle.value]).toEqual([[], true]);
});

test("a run waits until an edit of any cell is saved", async () => {
  const { server, notebook, cell } = await openNotebook();
  cell("a").draft.edit("new");
  notebook.runs.runCell(cell("b"));
  expect(server.takeFrames()).toMatchObject([
    ["cell_source_update", { cell_id: "a", source: "new" }],
  ]);
  const outline = { id: "a", source: null, source_hash: "#new" };
  server.emit("dag_update", { edges: [], variant_groups: [], cells: [outline] });
  expect(server.takeFrames()).toEqual([execute("b")]);
});

test("a cell whose edit cannot be saved is not run", async () => {
  const { server, notebook, cell } = await openNotebook();
  cell("a").draft.edit("mine");
  server.sendSnapshot([cellView("a", "theirs")]);
  notebook.runs.runCell(cell("a"));
  expect([server.takeFrames(), notebook.runs.idle.value]).toEqual([[], true]);
  expect(toast).toHaveBeenCalledWith(expect.stringMatching(/^Not run/), { failed: true });
});

test.each([
  ["all", [["cell_execute_cascade", { cell_id: "b", plan_id: "p" }]], ["c"]],
  ["target", [["cell_execute_force", { cell_id: "b" }]], ["c"]],
  ["cancel", [], []],
] as const)("answering a cascade prompt with %s", async (answer, frames, waiting) => {
  const { server, notebook, cell } = await openNotebook();
  for (const id of "bc") notebook.runs.runCell(cell(id));
  server.emit("cascade_prompt", { cell_id: "b", plan_id: "p" });
  expect(server.takeFrames()).toEqual([execute("b")]);
  notebook.runs.answerCascade(answer);
  expect([server.takeFrames(), [...notebook.runs.waiting.value]]).toEqual([frames, waiting]);
});

test("a request that loses a race with another client's run is sent again", async () => {
  const { server, notebook, cell } = await openNotebook();
  notebook.runs.runCell(cell("a"));
  server.emit("run_started", { cell_ids: ["c"] });
  server.emit("error", { code: "notebook_busy", error: "busy" });
  server.emit("run_finished", { success: true });
  expect(server.takeFrames()).toEqual([execute("a"), execute("a")]);
  expect(toast).not.toHaveBeenCalled();
});

test("widget changes queued behind a package job are sent as one", async () => {
  const { server, notebook, cell } = await openNotebook();
  server.emit("environment_job_started", { environment_job: { status: "running" } });
  for (const values of [{ x: 1, y: 1 }, { x: 2 }]) notebook.runs.updateWidget(cell("a"), values);
  server.emit("environment_job_finished", { environment_job: { status: "completed" } });
  expect(server.takeFrames()).toEqual([
    ["widget_update", { cell_id: "a", values: { x: 2, y: 1 } }],
  ]);
});

test("Stop cancels the run and empties the queue", async () => {
  const { server, notebook, cell } = await openNotebook();
  server.emit("run_started", { cell_ids: ["a"] });
  notebook.runs.runCell(cell("b"));
  notebook.runs.stop();
  server.emit("run_finished", { success: true });
  expect(server.takeFrames()).toEqual([["notebook_cancel", {}]]);
});

test("a tab that joins during a run knows which cells have finished", async () => {
  const { server, notebook } = await openNotebook();
  const cells = [cellView("a"), { ...cellView("b"), status: "running" as const }, cellView("c")];
  server.sendSnapshot(cells, { running_cell_ids: ["a", "b", "c"] });
  expect([...notebook.runs.waiting.value]).toEqual(["b", "c"]);
});

test.each([
  [undefined, [["cell_execute_cascade", { cell_id: "b", plan_id: "p" }]]],
  [[{ cell_id: "a", reason: "it writes files" }], []],
])("running a cell twice accepts only a prompt without side effects", async (effects, frames) => {
  const { server, notebook, cell } = await openNotebook();
  server.emit("cascade_prompt", { cell_id: "b", plan_id: "p", side_effects: effects });
  notebook.runs.runCell(cell("b"));
  expect([server.takeFrames(), notebook.runs.busy.value]).toEqual([frames, false]);
});

function refuse(server: FakeServer, status: "ready" | "error", refused_replay?: string) {
  const output = { stdout: "", stderr: "", displays: [], output_order: [] };
  const failure = { error: "No.", error_code: "refused", refused_replay };
  server.takeFrames();
  server.emit("run_started", { cell_ids: ["b"] });
  server.emit("cell_error", { cell_id: "b", ...output, ...failure });
  server.emit("cell_status", { cell_id: "b", status });
  server.emit("run_finished", { success: false });
  return server.takeFrames();
}

test.each([
  ["error", "cell_execute"],
  ["ready", "cell_execute_rerun"],
] as const)("a cell left %s for lack of consent gets its prompt, once", async (status, type) => {
  const { server, notebook } = await openNotebook();
  notebook.runs.runNotebook("notebook_run_stale");
  expect(refuse(server, status, "a")).toEqual([[type, { cell_id: "b" }]]);
  expect(refuse(server, status, "a")).toEqual([]);
});

test("a refusal in another client's run asks nothing here", async () => {
  const { server } = await openNotebook();
  expect(refuse(server, "error", "a")).toEqual([]);
});

test("a refusal that leaves its cell ready is told in a toast", async () => {
  const { server, notebook, cell } = await openNotebook();
  notebook.runs.runCell(cell("b"), "cell_execute_force");
  expect(refuse(server, "ready")).toEqual([]);
  expect(toast).toHaveBeenCalledWith("Not run. No.", { failed: true });
});

test.each([
  ["!echo hi", ["_exit_code"], "!echo hi"],
  ["print([next(gen) for _ in range(k)])", [], "print([next(gen) for _ in…"],
  ["x".repeat(40), [], `${"x".repeat(29)}…`],
])("a prompt's label for %s", async (source, defines, label) => {
  const { cell } = await openNotebook([{ ...cellView("a", source), defines }]);
  expect(cell("a").label.value).toBe(label);
});
