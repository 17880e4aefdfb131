import type { ComponentChildren } from "preact";
import { useRef } from "preact/hooks";
import { PlainText } from "../outputs/PlainText";
import type { LogEntry } from "../protocol.generated";
import { isComposed } from "../ui/keys";
import { Notice } from "../ui/Notice";

/** What was evaluated, and what came of it. */
export function ReplLog(props: { entries: LogEntry[]; children?: ComponentChildren }) {
  return (
    <div class="repl" role="log">
      {props.entries.map(({ expr, stdout, result, error }) => (
        <div>
          {expr && <pre class="repl-input">{expr}</pre>}
          {stdout && <PlainText text={stdout} />}
          {result && <PlainText text={result} />}
          {error && (
            <Notice tone="error">
              {error.includes("\x1b") ? <PlainText text={error} /> : error}
            </Notice>
          )}
        </div>
      ))}
      {props.children}
    </div>
  );
}

interface InputProps {
  history: string[];
  /** Returns false if the code could not be sent, which leaves it in the box. */
  evaluate: (code: string) => boolean;
  keepInView: boolean;
}

/** The box in which code is typed. The arrow keys go through `history`. */
export function ReplInput({ history, evaluate, keepInView }: InputProps) {
  const back = useRef(0);
  const typed = useRef(""); // What the box held before the arrow keys replaced it.

  function onKeyDown(event: KeyboardEvent) {
    if (isComposed(event)) return;
    const input = event.currentTarget as HTMLTextAreaElement;
    const step = { ArrowUp: 1, ArrowDown: -1 }[event.key];
    if (step && !input.value.includes("\n")) {
      if (!back.current) typed.current = input.value;
      back.current = Math.max(0, Math.min(history.length, back.current + step));
      input.value = back.current ? history.at(-back.current)! : typed.current;
    } else if (event.key === "Enter" && !event.shiftKey) {
      if (input.value.trim() && evaluate(input.value)) [input.value, back.current] = ["", 0];
    } else return;
    event.preventDefault();
  }

  return (
    <textarea
      rows={2}
      aria-label="Expression"
      placeholder="An expression, then Enter"
      spellcheck={false}
      onKeyDown={onKeyDown}
      ref={(input) => void (keepInView && input?.scrollIntoView({ block: "nearest" }))}
    />
  );
}
