import { useComputed } from "@preact/signals";
import { Bell, Ellipsis, FastForward, Play, Search, Square } from "lucide-preact";
import { bind, keyLabel } from "../commands/command";
import { NOTEBOOK_COMMANDS as COMMANDS } from "../commands/notebookCommands";
import { displayStatus } from "../cells/CellStatus";
import { HOME } from "../router";
import { useNotebook, type Notebook } from "../state/notebook";
import { FORCE_STOP_AFTER_MS } from "../state/runs";
import { Button, IconButton, singleClick } from "../ui/Button";
import { useDebounced } from "../ui/hooks";
import { Logo } from "../ui/Logo";
import { Menu } from "../ui/Menu";
import { allowNotifications, LONG_RUN_MS, notifications } from "./alerts";
import { Presence } from "./Presence";
import { QueueMenu } from "./Queue";

function menuOf(notebook: Notebook) {
  const { rerunAll, undo, rename, appView, theme, wide, lineNumbers, author } = COMMANDS;
  return [
    bind([rerunAll, undo, COMMANDS.formatAll], notebook),
    bind([rename, appView], notebook),
    bind([theme, wide, lineNumbers, COMMANDS.vim, author, COMMANDS.shortcuts], notebook),
    bind([COMMANDS.close], notebook),
  ];
}

export function TopBar() {
  const notebook = useNotebook();
  return (
    <header class="top-bar">
      <a href={HOME} class="home-link" aria-label="All notebooks" title="All notebooks">
        <Logo />
      </a>
      <h1 class="clipped">
        <button title={`Rename ${notebook.path}`} onClick={() => COMMANDS.rename.run(notebook)}>
          {notebook.settings.name}
        </button>
      </h1>
      <Activity />
      <QueueMenu />
      <Presence />
      <RunButtons />
      <IconButton
        icon={Search}
        label={`${COMMANDS.palette.label} (${keyLabel("Mod-k")})`}
        onClick={() => COMMANDS.palette.run(notebook)}
      />
      <Menu icon={Ellipsis} label="Notebook actions" groups={() => menuOf(notebook)} />
    </header>
  );
}

/** What the session is doing, as a link to where it happens. */
function Activity() {
  const notebook = useNotebook();
  const { runs, cells, connection } = notebook;
  const state = useComputed(() => {
    if (!connection.live.value) return "Offline";
    if (notebook.environmentBusy.value) return "Installing packages";
    const plan = runs.plan.value;
    const queued = runs.queued.value.length;
    if (!plan && queued) return `${queued} queued`;
    if (!plan) return cells.all.value.some(({ draft }) => draft.dirty.value) ? "Unsaved" : "Saved";
    if (notebook.debugger.isPaused.value) return "Paused";
    const position = Math.min(runs.finished.value.size + 1, plan.length);
    const running = plan.length > 1 ? `Running ${position} of ${plan.length}` : "Running";
    return queued ? `${running}, ${queued} queued` : running;
  }).value;
  const show = () => {
    if (notebook.environmentBusy.peek()) notebook.panel.value = "environment";
    else notebook.cells.focus(cells.all.peek().find(({ status }) => status.peek() === "running"));
  };
  return (
    <span class="activity clipped">
      {/^(Running|Installing)/.test(state) ? (
        <button data-status="running" onClick={show}>
          <i class="dot" />
          {state}
        </button>
      ) : (
        state
      )}
    </span>
  );
}

function WhileBusy() {
  const notebook = useNotebook();
  const stopping = notebook.runs.stoppingSince.value !== null;
  const canForce = useDebounced(stopping, FORCE_STOP_AFTER_MS) && stopping;
  const isLong = useDebounced(true, LONG_RUN_MS / 2, false);
  return (
    <>
      {isLong && notifications.value === "default" && (
        <IconButton icon={Bell} label="Notify me when long runs end" onClick={allowNotifications} />
      )}
      <Button
        key="stop"
        icon={Square}
        tone="danger"
        title={canForce ? "Kill the kernel. What the cell has made is lost" : undefined}
        onClick={singleClick(() => COMMANDS.stop.run(notebook))}
      >
        {canForce ? "Force stop" : stopping ? "Stopping" : "Stop"}
      </Button>
    </>
  );
}

function RunButtons() {
  const notebook = useNotebook();
  const stale = useComputed(() => {
    const cells = notebook.cells.active.value;
    // "Run stale" takes every cell that is not ready, so those are the ones counted.
    const due = cells.filter(({ isDue }) => isDue.value);
    return due.some(({ view }) => displayStatus(view.value) === "stale") ? due.length : 0;
  }).value;
  if (notebook.runs.busy.value) return <WhileBusy />;
  return (
    <>
      {stale > 0 && (
        <Button
          key="stale"
          icon={Play}
          onClick={singleClick(() => COMMANDS.runStale.run(notebook))}
        >
          Run {stale} stale
        </Button>
      )}
      <Button
        key="all"
        icon={FastForward}
        tone="primary"
        onClick={singleClick(() => COMMANDS.runAll.run(notebook))}
      >
        Run all
      </Button>
    </>
  );
}
