import type { ComponentChildren } from "preact";
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { consoleText, type ConsoleText } from "../state/terminal";
import { plural } from "../ui/format";
import { Ansi } from "./Ansi";

const TAIL_LINES = 400;
const TAIL_CHARACTERS = 60_000;

interface Props {
  terminal: ConsoleText;
  stream?: string;
  /** Offered when some of the text is not shown. */
  downloadLink?: ComponentChildren;
}

/** The end of a console. It follows new lines until the reader scrolls up. */
export function Console({ terminal, stream = "stdout", downloadLink }: Props) {
  const [expanded, setExpanded] = useState(false);
  const box = useRef<HTMLPreElement>(null);
  const following = useRef(true);
  useLayoutEffect(() => {
    if (following.current) box.current!.scrollTop = box.current!.scrollHeight;
  });

  const start = expanded ? 0 : startOfTail(terminal.lines);
  const hidden = start + terminal.dropped;
  return (
    <div>
      {(hidden > 0 || terminal.clipped) && (
        <p class="output-note">
          {hidden > 0 && <span>{plural(hidden, "earlier line")} not shown.</span>}
          {terminal.clipped && <span>Very long lines are cut.</span>}
          {start > 0 && (
            <button class="link" onClick={() => setExpanded(true)}>
              Show more
            </button>
          )}
          {downloadLink}
        </p>
      )}
      <pre
        ref={box}
        class={`console ${stream}`}
        onScroll={({ currentTarget: { scrollTop, scrollHeight, clientHeight } }) => {
          following.current = scrollHeight - scrollTop - clientHeight < 24;
        }}
      >
        <Ansi text={terminal.lines.slice(start).join("\n")} />
      </pre>
    </div>
  );
}

function startOfTail(lines: readonly string[]): number {
  let start = lines.length;
  let size = 0;
  while (start > 0 && lines.length - start < TAIL_LINES && size < TAIL_CHARACTERS) {
    size += lines[--start]!.length;
  }
  return start;
}

/** Finished console text, such as a job's log. */
export function Log({ text, stream }: { text: string; stream?: string }) {
  const terminal = useMemo(() => consoleText(text), [text]);
  return <Console terminal={terminal} stream={stream} />;
}
