import type { DebugCommandPayload } from "../protocol.generated";
import type { Notebook } from "../state/notebook";
import type { Command } from "./command";

function step(label: string, key: string, action: DebugCommandPayload["action"]) {
  return {
    label,
    keys: [key],
    // Not only while paused: between two steps, the browser must not take the key.
    when: (notebook) => notebook.debugger.isActive.peek(),
    run: (notebook) => notebook.debugger.send(action),
  } satisfies Command<Notebook>;
}

export const DEBUG_COMMANDS = {
  resume: step("Continue", "F8", "continue"),
  stepOver: step("Step over", "F10", "step_over"),
  stepIn: step("Step into", "F11", "step_in"),
  stepOut: step("Step out", "Shift-F11", "step_out"),
};
