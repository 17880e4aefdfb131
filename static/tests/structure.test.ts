import { expect, test } from "vitest";
import { advance, cellView, openNotebook } from "./server";

/** A notebook of a, b and c, whose server gives a new cell the id n. */
async function open() {
  const opened = await openNotebook();
  const { server } = opened;
  server.replies["POST /s1/cells"] = { id: "n" };
  /** Let `operation` finish, with the server's cells becoming `ids`. */
  async function finish(operation: Promise<unknown>, ids: string) {
    const cells = [...ids].map((id) => cellView(id));
    await advance();
    server.sendSnapshot(cells);
    await operation;
  }
  return { ...opened, structure: opened.notebook.structure, finish };
}

test.each([
  [{}, {}],
  [{ before: "b" }, { before_cell_id: "b" }],
  [{ after: "a", before: "b" }, { after_cell_id: "a" }],
])("adding at %j", async (position: { after?: string; before?: string }, expected) => {
  const { server, structure, cell, finish } = await open();
  const { after = "", before = "" } = position;
  await finish(
    structure.add({ source: "x" }, { after: cell(after), before: cell(before) }),
    "anbc",
  );
  expect(server.requests).toEqual([["POST /s1/cells", { source: "x", author: null, ...expected }]]);
  expect([cell("n").selected.value, cell("n").focusRequest.value]).toEqual([true, "editor"]);
});

test("a move is one request, and its undo sends back the reply's step", async () => {
  const { server, structure, cell, finish } = await open();
  const undo = { action: "move", cell_id: "a" };
  const cells = (ids: string) => [...ids].map((id) => ({ id }));
  server.replies["POST /s1/cells/a/move"] = { cell_id: "a", undo, cells: cells("bac") };
  server.replies["POST /s1/undo"] = { cell_id: "a", undo: null, cells: cells("abc") };
  await finish(structure.move(cell("a"), cell("b"), "after"), "bac");
  await finish(structure.undo(), "abc");
  await structure.undo();
  expect(server.requests).toEqual([
    ["POST /s1/cells/a/move", { after_cell_id: "b" }],
    ["POST /s1/undo", undo],
  ]);
});

test("a split counts code points, and loses no text if it is refused", async () => {
  const { server, notebook, cell } = await openNotebook([cellView("a", "🥖\nx")]);
  server.replies["POST /s1/cells/a/split"] = 403;
  await expect(notebook.structure.split(cell("a"), 3)).rejects.toThrow("status 403");
  expect(server.requests).toMatchObject([["POST /s1/cells/a/split", { offset: 2 }]]);
  expect(cell("a").draft.text.value).toBe("🥖\nx");
});

test("a merge is not asked for while typing cannot be saved", async () => {
  const { server, structure, cell } = await open();
  cell("b").draft.edit("mine");
  cell("b").draft.receive({ source: "theirs", hash: "#theirs" });
  await expect(structure.mergeWithNext(cell("a"))).rejects.toThrow("not saved");
  expect(server.requests).toEqual([]);
});
