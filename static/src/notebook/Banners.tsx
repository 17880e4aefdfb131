import { X } from "lucide-preact";
import { useState } from "preact/hooks";
import { useNotebook } from "../state/notebook";
import type { UnsentEdit } from "../state/unsent";
import { Button, IconButton } from "../ui/Button";
import { plural } from "../ui/format";
import { Notice } from "../ui/Notice";
import { toastOnError } from "../ui/toasts";
import { RunEndingNotice } from "./Queue";

const MAX_UNLISTED_FILES = 3;

/** Notices about the whole notebook. The urgent ones stay in view while the cells scroll. */
export function Banners() {
  const notebook = useNotebook();
  const { diagnostics, environment } = notebook.settings;
  const note = notebook.notes.value.at(-1);
  return (
    <>
      <div class="banners pinned">
        <ConnectionBanner />
        <RunEndingNotice />
        {diagnostics.map(({ file, line, message }) => (
          <Notice tone="error">
            <code>{line === null ? file : `${file}:${line}`}</code> {message}
          </Notice>
        ))}
        {environment.sync_state === "failed" && !notebook.environmentBusy.value && (
          <Notice
            tone="error"
            actions={
              <Button onClick={() => (notebook.panel.value = "environment")}>Show the log</Button>
            }
          >
            The notebook's packages could not be installed.
          </Notice>
        )}
        {notebook.unsent.orphans.value.map((orphan) => (
          <Orphan orphan={orphan} />
        ))}
        {note && (
          <Notice
            tone="info"
            actions={
              <IconButton icon={X} label="Dismiss" onClick={() => (notebook.notes.value = [])} />
            }
          >
            Note from the agent: {note.text}
          </Notice>
        )}
      </div>
      <div class="banners">
        <UnlistedFiles />
      </div>
    </>
  );
}

export function ConnectionBanner() {
  const { connection } = useNotebook();
  const state = connection.state.value;
  if (state.phase === "reconnecting") {
    return <Notice tone="warn">Reconnecting to the server. What you type is kept.</Notice>;
  }
  if (state.phase !== "closed") return null;
  const reopen = state.canReopen && <Button onClick={() => connection.reopen()}>Reopen</Button>;
  return (
    <Notice tone="warn" actions={reopen}>
      {state.message}
    </Notice>
  );
}

function Orphan({ orphan }: { orphan: UnsentEdit }) {
  const { structure, unsent } = useNotebook();
  const { source } = orphan;
  const actions = (
    <>
      <Button onClick={() => toastOnError(structure.restoreOrphan(orphan))}>Restore my text</Button>
      <Button onClick={() => unsent.discard(orphan)}>Discard it</Button>
    </>
  );
  return (
    <Notice tone="warn" actions={actions}>
      A cell was deleted while you were editing it: <code>{source.trim().slice(0, 60)}</code>
    </Notice>
  );
}

function UnlistedFiles() {
  const notebook = useNotebook();
  const [dismissed, setDismissed] = useState<string[]>([]);
  const files = notebook.settings.unlisted_files.filter((file) => !dismissed.includes(file));
  return (
    <>
      {files.slice(0, MAX_UNLISTED_FILES).map((file) => (
        <Notice
          key={file}
          tone="info"
          actions={
            <>
              <Button onClick={() => toastOnError(notebook.structure.add({ file }, {}, "cell"))}>
                Add as a cell
              </Button>
              <IconButton
                icon={X}
                label="Dismiss"
                onClick={() => setDismissed([...dismissed, file])}
              />
            </>
          }
        >
          <code>cells/{file}</code> is not part of the notebook.
        </Notice>
      ))}
      {files.length > MAX_UNLISTED_FILES && (
        <Notice
          tone="info"
          actions={
            <Button onClick={() => setDismissed([...dismissed, ...files])}>Dismiss all</Button>
          }
        >
          And {plural(files.length - MAX_UNLISTED_FILES, "more file")}.
        </Notice>
      )}
    </>
  );
}
