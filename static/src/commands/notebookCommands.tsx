import { codeTools } from "../editor/addons";
import { KINDS } from "../editor/languages";
import { PANELS } from "../panels/registry";
import { author, diagnostics, lineNumbers, toggleTheme, vim, wide } from "../preferences";
import { HOME, linkTo } from "../router";
import type { Notebook } from "../state/notebook";
import { showNameDialog, showDialog } from "../ui/dialogs";
import { toast } from "../ui/toasts";
import { CELL_COMMANDS, LANGUAGE_COMMANDS } from "./cellCommands";
import { bind, type BoundCommand, type Command } from "./command";
import { DEBUG_COMMANDS } from "./debugCommands";
import { Palette } from "./Palette";
import { Shortcuts } from "./Shortcuts";

export const NOTEBOOK_COMMANDS = {
  runStale: {
    label: "Run stale cells",
    keys: ["Mod-Alt-Enter"],
    run: ({ runs }) => runs.runNotebook("notebook_run_stale"),
  },
  runAll: { label: "Run all cells", run: ({ runs }) => runs.runNotebook("notebook_run_all") },
  rerunAll: {
    label: "Run all again, without the cache",
    run: ({ runs }) => runs.runNotebook("notebook_rerun_all"),
  },
  stop: { label: "Stop", keys: ["i i"], run: ({ runs }) => runs.stop() },
  undo: {
    label: "Undo a delete, move, split, merge or rewrite",
    keys: ["z"],
    run: ({ structure }) => structure.undo(),
  },
  ...DEBUG_COMMANDS,
  find: {
    label: "Find and replace in the notebook",
    keys: ["f", "Mod-Shift-h"],
    run({ panel }) {
      panel.value = "find";
      document.querySelector<HTMLInputElement>(".find-row input")?.focus();
    },
  },
  formatAll: {
    label: "Format all cells",
    run: async (notebook) => (await codeTools()).format(notebook),
  },
  save: {
    label: "Save now",
    keys: ["Mod-s"],
    run(notebook) {
      notebook.cells.saveAll();
      toast("Cells are saved as you type");
    },
  },
  rename: {
    label: "Rename notebook",
    run: (notebook) =>
      showNameDialog("Rename notebook", notebook.settings.name, (name) =>
        notebook.configure("/name", { name }),
      ),
  },
  appView: {
    label: "Open the app view",
    run: ({ path, connection }) => open(linkTo("app", path, connection.sessionId.peek() ?? "")),
  },
  close: {
    label: "Close and stop its kernels",
    async run(notebook) {
      await notebook.unsent.flush();
      await notebook.rest.post("/close");
      location.hash = HOME;
    },
  },
  theme: { label: "Switch light and dark", run: toggleTheme },
  wide: { label: "Switch wide and narrow column", run: () => (wide.value = !wide.peek()) },
  lineNumbers: {
    label: "Hide or show line numbers",
    keys: ["Shift-l", "l"],
    run: () => (lineNumbers.value = !lineNumbers.peek()),
  },
  vim: { label: "Switch vim keys on or off", run: () => (vim.value = !vim.peek()) },
  diagnostics: {
    label: "Hide or show diagnostics",
    run: () => (diagnostics.value = !diagnostics.peek()),
  },
  author: {
    label: "Set your name",
    run: () =>
      showNameDialog("The name others see", author.peek(), (name) => (author.value = name.trim())),
  },
  palette: {
    label: "Find a command or cell",
    keys: ["Mod-k"],
    run: (notebook): void =>
      showDialog(<Palette notebook={notebook} commands={commandsFor(notebook)} />),
  },
  shortcuts: {
    label: "Keyboard shortcuts",
    keys: ["?", "h"],
    run(): void {
      const cell = [...Object.values(CELL_COMMANDS), ...LANGUAGE_COMMANDS];
      showDialog(<Shortcuts commands={[...cell, ...Object.values(NOTEBOOK_COMMANDS)]} />);
    },
  },
} satisfies Record<string, Command<Notebook>>;

/** Everything that can be done now, to the notebook and its selected cell. */
export function commandsFor(notebook: Notebook): BoundCommand[] {
  const cell = notebook.cells.selected.peek();
  const adding = Object.entries(KINDS).map(([language, { name }]) => ({
    label: `Add ${name} cell`,
    run: () => notebook.structure.add({ language }, { after: cell }),
  }));
  const panels = PANELS.map(({ id, title }) => ({
    label: `Show ${title.toLowerCase()}`,
    run: () => (notebook.panel.value = id),
  }));
  return [
    ...bind([...Object.values(NOTEBOOK_COMMANDS), ...adding, ...panels], notebook),
    ...(cell
      ? bind([...Object.values(CELL_COMMANDS), ...LANGUAGE_COMMANDS], { cell, notebook })
      : []),
  ];
}
