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

test.each([
  ["a", "after", "b", "bac"],
  ["a", "after", "c", "bca"],
  ["c", "before", "a", "cab"],
] as const)("moving %s %s %s gives %s, and can be undone", async (id, side, target, order) => {
  const { server, structure, cell, finish } = await open();
  server.replies["PUT /s1/cells/reorder"] = { cells: [...order].map((id) => ({ id })) };
  await finish(structure.move(cell(id), cell(target), side), order);
  await finish(structure.undo(), "abc");
  expect(server.requests.map(([, body]) => body)).toEqual([
    { cell_ids: [...order] },
    { cell_ids: [..."abc"] },
  ]);
});

test.each([
  ["ac", { after_cell_id: "a" }],
  ["c", { before_cell_id: "c" }],
])("undoing a deletion restores the unsaved text among %s", async (remaining, position) => {
  const { server, structure, cell, finish } = await open();
  cell("b").draft.edit("unsaved");
  await finish(structure.remove(cell("b")), remaining);
  expect(cell("c").selected.value).toBe(true);
  await finish(structure.undo(), "nc");
  expect(server.requests).toEqual([
    ["DELETE /s1/cells/b", undefined],
    ["POST /s1/cells", { language: "python", source: "unsaved", author: null, ...position }],
  ]);
});

test("splitting moves the text after the cursor to a new cell", async () => {
  const { server, structure, cell, finish } = await open();
  cell("a").draft.edit("one\n\ntwo");
  await finish(structure.split(cell("a"), 4), "anbc");
  expect(server.requests).toMatchObject([
    ["POST /s1/cells", { source: "two", after_cell_id: "a" }],
  ]);
  expect(cell("a").draft.text.value).toBe("one");
});

test("a split that the server refuses loses no text", async () => {
  const { server, structure, cell } = await open();
  server.replies["POST /s1/cells"] = 403;
  await expect(structure.split(cell("a"), 1)).rejects.toThrow("status 403");
  expect(cell("a").draft.text.value).toBe("a = 1");
});

test("merging joins two cells with a blank line", async () => {
  const { server, structure, cell, finish } = await open();
  await finish(structure.mergeWithNext(cell("a")), "ac");
  expect(server.requests).toEqual([["DELETE /s1/cells/b", undefined]]);
  expect(cell("a").draft.text.value).toBe("a = 1\n\nb = 1");
});
