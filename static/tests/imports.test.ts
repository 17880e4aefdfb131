import { expect, test } from "vitest";
import { importedNames } from "../src/state/imports";

test.each([
  ["from torch.utils.data import DataLoader\ndata = 1", ["DataLoader"]],
  ["import os.path, numpy.random as npr", ["os", "npr"]],
  ["from . import model as m; import json", ["m", "json"]],
  ["from a import (\n    b,  # (c)\n    d as é,\n)\nx = 1", ["b", "é"]],
  ["try:\n    from a import b, \\\n        c\nexcept ImportError: pass", ["b", "c"]],
  ["important = 1  # import this", []],
])("%j binds %j", (source, names) => {
  expect(importedNames(source)).toEqual(names);
});
