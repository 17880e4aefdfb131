import { useEffect, useLayoutEffect, useRef } from "preact/hooks";
import type { AssistantEntry } from "../protocol.generated";
import { useNotebook } from "../state/notebook";
import { Button } from "../ui/Button";
import { isEnter } from "../ui/keys";
import { Notice } from "../ui/Notice";
import { toastOnError } from "../ui/toasts";
import { Conversation } from "./conversation";
import { Reply } from "./Reply";
import { ToolCall } from "./ToolCall";
import "./assistant.css";

export function AssistantPanel() {
  const notebook = useNotebook();
  const { socket, connection } = notebook;
  const conversation = Conversation.of(notebook);
  const { draft } = conversation;
  const state = conversation.state.value;
  const entries = conversation.entries.value;
  const live = connection.live.value;
  const model = String(notebook.settings.ai.model ?? "");

  useEffect(() => void (live && socket.send("assistant_sync", {})), [live, model]);

  const log = useRef<HTMLDivElement>(null);
  const atEnd = useRef(true);
  useLayoutEffect(() => {
    if (atEnd.current) log.current!.scrollTop = log.current!.scrollHeight;
  }, [entries]);

  const choose = (model: string | null) => toastOnError(notebook.configure("/ai", { model }));
  const ask = () => {
    atEnd.current = true;
    conversation.ask();
  };
  return (
    <div class="assistant">
      <div class="assistant-model">
        <label class="muted" for="assistant-model">
          Model
        </label>
        <input
          key={model}
          id="assistant-model"
          title={state?.host ? `Asked at ${state.host}` : undefined}
          placeholder={state?.model ?? ""}
          spellcheck={false}
          defaultValue={model}
          onChange={(event) => choose(event.currentTarget.value)}
        />
        {model && (
          <Button tone="quiet" onClick={() => choose(null)}>
            Use server default
          </Button>
        )}
      </div>
      <div
        class="assistant-log"
        role="log"
        ref={log}
        onScroll={({ currentTarget: box }) =>
          (atEnd.current = box.scrollHeight - box.scrollTop - box.clientHeight < 24)
        }
      >
        {state?.problem && !entries.length && <Notice tone="warn">{state.problem}</Notice>}
        {state && !state.problem && !entries.length && (
          <p class="muted">
            Ask about this notebook, or for a change to it. Its cells, outputs and errors go to{" "}
            {state.host}, without your secrets. Deleting a cell, changing packages and running new
            code wait for your approval.
          </p>
        )}
        {entries.map((entry) => (
          <ChatEntry key={entry.id} entry={entry} />
        ))}
        {state?.busy && entries.at(-1)?.status !== "waiting" && <progress />}
      </div>
      <textarea
        rows={3}
        aria-label="Message"
        placeholder="Ask, then Enter"
        value={draft.value}
        onInput={(event) => (draft.value = event.currentTarget.value)}
        onKeyDown={(event) => {
          if (!isEnter(event) || event.shiftKey) return;
          event.preventDefault();
          ask();
        }}
      />
      <div class="actions">
        {entries.length > 0 && (
          <Button tone="quiet" onClick={() => socket.send("assistant_clear", {})}>
            New conversation
          </Button>
        )}
        {state?.busy ? (
          <Button onClick={() => socket.send("assistant_stop", {})}>Stop</Button>
        ) : (
          <Button tone="primary" disabled={!live || !draft.value.trim()} onClick={ask}>
            Send
          </Button>
        )}
      </div>
    </div>
  );
}

function ChatEntry({ entry }: { entry: AssistantEntry }) {
  switch (entry.kind) {
    case "user":
      return (
        <p class="asked" title={entry.author ?? undefined}>
          {entry.text}
        </p>
      );
    case "assistant":
      return <Reply text={entry.text} />;
    case "tool":
      return <ToolCall entry={entry} />;
    default:
      return <Notice tone={entry.kind === "error" ? "error" : "info"}>{entry.text}</Notice>;
  }
}
