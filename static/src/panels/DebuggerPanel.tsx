import { ArrowDownToDot, ArrowUpFromDot, Bug, Pause, Play, RedoDot, Square } from "lucide-preact";
import { CellLink } from "../cells/CellLink";
import { keyLabel } from "../commands/command";
import { DEBUG_COMMANDS } from "../commands/debugCommands";
import type { DebugStatePayload } from "../protocol.generated";
import { useNotebook } from "../state/notebook";
import { Button, IconButton } from "../ui/Button";
import { Field, Form } from "../ui/Form";
import { Notice } from "../ui/Notice";
import { Frames } from "./Frames";
import { ReplInput, ReplLog } from "./Repl";

const STEPS = [
  { ...DEBUG_COMMANDS.resume, icon: Play },
  { ...DEBUG_COMMANDS.stepOver, icon: RedoDot },
  { ...DEBUG_COMMANDS.stepIn, icon: ArrowDownToDot },
  { ...DEBUG_COMMANDS.stepOut, icon: ArrowUpFromDot },
];
const STATUSES = {
  starting: "Starting to debug",
  running: "Debugging",
  paused: "Paused while debugging",
  ended: "Finished debugging",
};

export default function DebuggerPanel() {
  const notebook = useNotebook();
  const state = notebook.debugger.state.value;
  return (
    <>
      {notebook.debugger.isActive.value ? <Steps /> : <Start />}
      {state && <Run {...state} />}
    </>
  );
}

function Start() {
  const notebook = useNotebook();
  const cell = notebook.cells.selected.value;
  return (
    <>
      <p class="muted">
        Click in a cell's margin to set a breakpoint. With none, the run pauses at its first line.
        It works on copies of the cell's inputs, and its result is not kept.
      </p>
      <div class="actions start">
        <Button
          icon={Bug}
          disabled={cell?.language.value !== "python"}
          onClick={() => notebook.debugger.start(cell!)}
        >
          Debug the selected cell
        </Button>
      </div>
    </>
  );
}

function Steps() {
  const notebook = useNotebook();
  const status = notebook.debugger.state.value?.status;
  return (
    <div class="actions start" role="toolbar" aria-label="Steps">
      {STEPS.map(({ label, keys, icon, run }) => (
        <IconButton
          icon={icon}
          label={label}
          title={`${label} (${keyLabel(keys[0]!)})`}
          disabled={status !== "paused"}
          onClick={() => run(notebook)}
        />
      ))}
      <IconButton
        icon={Pause}
        label="Pause"
        disabled={status !== "running"}
        onClick={() => notebook.debugger.send("pause")}
      />
      <IconButton
        icon={Square}
        size={13}
        label="Stop debugging"
        onClick={() => notebook.runs.stop()}
      />
    </div>
  );
}

function Run(state: DebugStatePayload) {
  const { debugger: debug, cells } = useNotebook();
  const { cell_id, status, log, left_out, prompt, password } = state;
  const cell = cells.get(cell_id);
  const again = cell && status === "ended" && (
    <Button onClick={() => debug.start(cell, true)}>Run those again, and debug</Button>
  );
  return (
    <>
      <p role="status">
        {STATUSES[status]} <CellLink id={cell_id} />
      </p>
      {left_out.length > 0 && (
        <Notice tone="warn" actions={again}>
          Left out: {left_out.join(", ")}. That needs cells to run again which act outside the
          kernel.
        </Notice>
      )}
      {status === "paused" && (
        <Frames {...state} onSelect={(frame) => debug.send("select", { frame })} />
      )}
      <ReplLog entries={log} />
      {prompt !== null && (
        <Form action="Answer" submit={({ text }) => debug.send("answer", { text })}>
          <Field label={prompt || "Input"} name="text" secret={password} />
        </Form>
      )}
      {status !== "ended" && (
        <ReplInput
          history={log.flatMap(({ expr }) => expr ?? [])}
          evaluate={(text) => debug.isPaused.peek() && debug.send("evaluate", { text })}
          keepInView={Boolean(log.at(-2)?.expr ?? log.at(-1)?.expr)}
        />
      )}
    </>
  );
}
