import { expect, test } from "vitest";
import { cellView, openNotebook, ROUTE } from "./server";

/** Type "mine" in cell a, and leave the page before the server has saved it. */
async function typeAndLeave() {
  const { notebook, cell } = await openNotebook();
  cell("a").draft.edit("mine");
  notebook.close();
}

test.each([
  ["a = 1", true, undefined],
  ["mine", false, undefined],
  ["theirs", true, "conflict"],
])("an edit survives a reload when the server has %j", async (saved, dirty, saveError) => {
  await typeAndLeave();
  const { draft } = (await openNotebook([cellView("a", saved)])).cell("a");
  expect([draft.text.value, draft.dirty.value, draft.saveError.value?.kind]).toEqual([
    "mine",
    dirty,
    saveError,
  ]);
});

test("an edit whose cell has gone by the next visit is an orphan until it is discarded", async () => {
  await typeAndLeave();
  const { unsent } = (await openNotebook([])).notebook;
  expect(unsent.orphans.value).toMatchObject([{ cellId: "a", source: "mine" }]);
  unsent.discard(unsent.orphans.value[0]!);
  expect(unsent.orphans.value).toEqual([]);
});

test.each([
  ["the app view", { ...ROUTE, page: "app" as const }],
  ["another notebook", { ...ROUTE, path: "/other" }],
])("%s neither shows nor erases a stored edit", async (_, route) => {
  await typeAndLeave();
  const visit = await openNotebook(undefined, route);
  expect(visit.cell("a").draft.text.value).toBe("a = 1");
  visit.notebook.close();
  expect((await openNotebook()).cell("a").draft.text.value).toBe("mine");
});

test.each([
  { text: "mine", editing: false, orphans: ["mine"] },
  { text: "a = 1", editing: true, orphans: ["a = 1"] },
  { text: "a = 1", editing: false, orphans: [] },
])("deleting a cell with $text (being edited: $editing)", async ({ text, editing, orphans }) => {
  const { server, notebook, cell } = await openNotebook();
  cell("a").draft.edit(text);
  if (editing) notebook.cells.focus(cell("a"), "editor");
  server.sendSnapshot([]);
  expect(notebook.unsent.orphans.value.map(({ source }) => source)).toEqual(orphans);
});

test.each([
  { text: "mine", online: true, asks: true },
  { text: "mine", online: false, asks: true },
  { text: "a = 1", online: false, asks: false },
])("closing the tab with $text (online: $online)", async ({ text, online, asks }) => {
  const { server, cell } = await openNotebook();
  if (!online) server.drop();
  cell("a").draft.edit(text);
  const event = new Event("beforeunload", { cancelable: true });
  dispatchEvent(event);
  expect(event.defaultPrevented).toBe(asks);
});
