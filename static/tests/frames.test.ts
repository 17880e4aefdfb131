import { expect, test, vi } from "vitest";
import { toast } from "../src/ui/toasts";
import { cellView, openNotebook } from "./server";

const PRINTED = {
  cell_id: "a",
  stdout: "hi",
  stderr: "",
  displays: [],
  output_order: [{ kind: "stdout", length: 2 }],
};

test.each([
  ["cell_output", { cache_hit: true, duration_ms: 5 }, { error: null }],
  ["cell_error", { error: "Boom", traceback: "at 1", duration_ms: 5 }, { cache_hit: false }],
] as const)("%s sets the result of its cell only", async (type, fields, implied) => {
  const { server, cell } = await openNotebook();
  const other = cell("b").view.value;
  server.emit(type, { ...PRINTED, ...fields });
  expect(cell("a").view.value).toMatchObject({ ...fields, ...implied });
  expect(cell("a").output.shown.value.blocks).toMatchObject([{ terminal: { lines: ["hi"] } }]);
  expect(cell("b").view.value).toBe(other);
});

test("a run clears the old error when it starts, and its prompt and progress when it ends", async () => {
  const { server, cell } = await openNotebook();
  const a = cell("a");
  server.emit("cell_error", { ...PRINTED, error: "Boom" });
  server.emit("cell_status", { cell_id: "a", status: "running" });
  server.emit("input_request", { cell_id: "a", prompt: "Name?" });
  server.emit("cell_iteration_progress", { cell_id: "a", iteration: 1, max_iter: 5 });
  expect([a.view.value.error, a.inputRequest.value?.prompt]).toEqual([null, "Name?"]);
  expect(a.progress.value).toEqual({ label: "Pass", done: 2, total: 5 });
  server.emit("cell_status", { cell_id: "a", status: "ready" });
  expect([a.inputRequest.value, a.progress.value, a.output.shown.value.blocks]).toEqual([
    null,
    null,
    [],
  ]);
});

test.each([
  ["ready", false],
  ["running", false],
  ["stale", true],
  ["error", true],
])("the status %s makes test results stale: %s", async (status, stale) => {
  const { server, cell } = await openNotebook();
  server.emit("cell_test_results", { cell_id: "a", stale: false });
  server.emit("cell_status", { cell_id: "a", status });
  expect(cell("a").view.value.test_result?.stale).toBe(stale);
});

test.each([
  ["delta", { text: "onetwo", notice: null }],
  ["notice", { text: "one", notice: "two" }],
  ["retry", { text: "", notice: "Attempt 2. two" }],
])("a %s in a streamed reply", async (kind, expected) => {
  const { server, cell } = await openNotebook();
  server.emit("cell_output_delta", { cell_id: "a", kind: "delta", text: "one" });
  server.emit("cell_output_delta", { cell_id: "a", kind, text: "two", attempt: 2 });
  expect(cell("a").streamed.value).toEqual(expected);
});

test.each([
  ["no change", { id: "a", source: null, source_hash: "#a = 1" }, "a = 1", []],
  ["a new source", { id: "a", source: "new", source_hash: "#new" }, "new", []],
  ["only a new hash", { id: "a", source: null, source_hash: "#new" }, "a = 1", ["notebook_sync"]],
  ["an unknown cell", { id: "z", source: "z", source_hash: "#z" }, "a = 1", ["notebook_sync"]],
])("a dag_update with %s", async (_, outline, text, requests) => {
  const { server, cell } = await openNotebook();
  server.emit("dag_update", { edges: [], variant_groups: [], cells: [outline] });
  expect(cell("a").draft.text.value).toBe(text);
  expect(server.takeFrames().map(([type]) => type)).toEqual(requests);
});

test("a snapshot keeps the cells that remain, and deselects a removed one", async () => {
  const { server, notebook, cell } = await openNotebook();
  const a = cell("a");
  notebook.cells.focus(cell("b"));
  server.sendSnapshot([cellView("c"), cellView("a")]);
  expect(notebook.cells.all.value.map(({ id }) => id)).toEqual(["c", "a"]);
  expect(cell("a")).toBe(a);
  expect(notebook.cells.selected.value).toBeNull();
});

test.each([
  ["switch", ["a", "c"]],
  ["sweep", ["a", "b", "c"]],
])("in %s mode the active cells are %j", async (mode, ids) => {
  const { server, notebook } = await openNotebook();
  const members = [
    { cell_id: "a", is_active: true },
    { cell_id: "b", is_active: false },
  ];
  server.emit("dag_update", { edges: [], variant_groups: [{ mode, members }], cells: [] });
  expect(notebook.cells.active.value.map(({ id }) => id)).toEqual(ids);
});

test.each([
  [null, ["refused", "refused"], []],
  ["b", [undefined, "refused"], []],
  ["c", [undefined, undefined], [["no", { failed: true }]]],
])("with edits of a and b in flight, an error for %s", async (cell_id, kinds, toasts) => {
  const { server, notebook, cell } = await openNotebook();
  const drafts = [cell("a").draft, cell("b").draft];
  drafts.forEach((draft) => draft.edit("mine"));
  notebook.cells.saveAll();
  server.emit("error", { code: "insufficient_scope", error: "no", cell_id });
  expect(drafts.map((draft) => draft.saveError.value?.kind)).toEqual(kinds);
  expect(vi.mocked(toast).mock.calls).toEqual(toasts);
});
