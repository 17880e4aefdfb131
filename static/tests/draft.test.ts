import { expect, test, vi } from "vitest";
import type { ErrorCode } from "../src/protocol.generated";
import { Draft, type SaveError } from "../src/state/draft";

const version = (source: string) => ({ source, hash: `#${source}` });

/** A draft of "base", and the arguments of each edit that it sends. */
function newDraft() {
  const sent: unknown[][] = [];
  return { sent, draft: new Draft(version("base"), (...edit) => sent.push(edit) > 0) };
}

test("typing is sent once, after a pause, without a byte order mark", () => {
  const { draft, sent } = newDraft();
  for (const text of ["a", "\uFEFFab"]) {
    draft.edit(text);
    vi.advanceTimersByTime(299);
  }
  expect(sent).toEqual([]);
  vi.advanceTimersByTime(1);
  expect(sent).toEqual([["ab", "#base", false]]);
});

test("a second edit waits for the first, and is based on it", () => {
  const { draft, sent } = newDraft();
  for (const text of ["one", "two"]) {
    draft.edit(text);
    draft.save();
  }
  expect(sent).toEqual([["one", "#base", false]]);
  expect(draft.acknowledge("#one")).toBe(true);
  vi.runAllTimers();
  expect(sent.slice(1)).toEqual([["two", "#one", false]]);
  draft.acknowledge("#two");
  expect([draft.dirty.value, draft.acknowledge("#other")]).toEqual([false, false]);
});

test.each([
  // typed, received, then the text, the base and whether they conflict
  ["base", "theirs", "theirs", "theirs", false],
  ["mine", "base", "mine", "base", false],
  ["mine", "mine", "mine", "mine", false],
  ["mine", "theirs", "mine", "base", true],
])("with %s typed and %s received", (typed, received, text, base, conflict) => {
  const { draft } = newDraft();
  draft.edit(typed);
  draft.receive(version(received));
  expect([draft.text.value, draft.base.value]).toEqual([text, version(base)]);
  expect(draft.saveError.value).toEqual(
    conflict ? { kind: "conflict", theirs: version(received) } : null,
  );
});

test.each([
  ["mine", [["mine", "#theirs", true]]],
  ["theirs", []],
])("a conflict sends nothing until it is resolved as %s", (choice, expected) => {
  const { draft, sent } = newDraft();
  draft.edit("mine");
  draft.receive(version("theirs"));
  vi.runAllTimers();
  draft.resolveConflict(choice);
  expect([draft.text.value, draft.saveError.value, sent]).toEqual([choice, null, expected]);
});

test.each<[ErrorCode | null, SaveError | null, number]>([
  ["cell_busy", null, 2],
  ["cell_locked", { kind: "locked", by: "Ada" }, 2],
  ["NOTEBOOK_QUIESCED", { kind: "refused", message: "no" }, 2],
  ["insufficient_scope", { kind: "refused", message: "no" }, 1],
  [null, { kind: "refused", message: "no" }, 1],
  ["cell_conflict", { kind: "conflict", theirs: version("theirs") }, 1],
])("the error %s shows %o, and the edit is sent %i times", (code, saveError, attempts) => {
  const { draft, sent } = newDraft();
  draft.edit("mine");
  draft.save();
  const details = { held_by: "Ada", source: "theirs", source_hash: "#theirs" };
  expect(draft.handleError({ code, error: "no", ...details })).toBe(true);
  vi.runAllTimers();
  expect([draft.saveError.value, sent.length]).toEqual([saveError, attempts]);
});

test("an error with no edit in flight is not the draft's", () => {
  expect(newDraft().draft.handleError({ code: "cell_busy", error: "no" })).toBe(false);
});

test.each([
  ["was lost", "base", "#base"],
  ["arrived unacknowledged", "one", "#one"],
])("after a reconnect, typing continues from an edit that %s", (_, saved, baseHash) => {
  const { draft, sent } = newDraft();
  draft.edit("one");
  draft.save();
  draft.edit("two");
  draft.receive(version(saved));
  draft.resend();
  expect([draft.saveError.value, sent.at(-1)]).toEqual([null, ["two", baseHash, false]]);
});
