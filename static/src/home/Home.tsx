import { FileUp, Plus } from "lucide-preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { useConfig } from "../api/config";
import { api, signOut } from "../api/http";
import type { DiscoveredNotebook, DiscoverReply } from "../protocol.generated";
import { Button } from "../ui/Button";
import { classes } from "../ui/format";
import { useAsync } from "../ui/hooks";
import { Logo } from "../ui/Logo";
import { Notice } from "../ui/Notice";
import { ThemeButton } from "../ui/ThemeButton";
import { toastOnError } from "../ui/toasts";
import { showCreateDialog, importFile } from "./adding";
import { NotebookRow } from "./NotebookRow";
import "./home.css";

export function Home() {
  const config = useConfig();
  const mayWrite = !config?.read_only;
  const [changes, setChanges] = useState(0);
  const [query, setQuery] = useState("");
  const [dropping, setDropping] = useState(false);
  const picker = useRef<HTMLInputElement>(null);
  const { value: found, error } = useAsync(() => api.get<DiscoverReply>("/discover"), [changes]);
  const refresh = () => setChanges((count) => count + 1);
  useEffect(() => void (document.title = "Strata"), []);

  async function importAll(files: File[]) {
    for (const file of files) await toastOnError(importFile(file, files.length === 1, refresh));
  }

  const editedAt = ({ edited_at }: DiscoveredNotebook) => (edited_at ? Date.parse(edited_at) : 0);
  const newestFirst = found?.notebooks.toSorted((a, b) => editedAt(b) - editedAt(a));
  const matching = newestFirst?.filter(({ name, path }) =>
    `${name} ${path.slice(found!.root.length)}`.toLowerCase().includes(query.toLowerCase()),
  );
  return (
    <div
      class={classes("home", dropping && "dropping")}
      onDragOver={(event) => {
        event.preventDefault();
        setDropping(mayWrite && event.dataTransfer!.types.includes("Files"));
      }}
      onDragLeave={() => setDropping(false)}
      onDrop={(event) => {
        event.preventDefault();
        setDropping(false);
        void importAll([...event.dataTransfer!.files]);
      }}
    >
      <header>
        <Logo />
        <strong>Strata</strong>
        <a href="docs">API</a>
        {config?.principal && (
          <button class="link" title={config.principal} onClick={() => toastOnError(signOut())}>
            Sign out
          </button>
        )}
        <ThemeButton />
      </header>
      <main>
        <div class="home-heading">
          <div>
            <h1>Notebooks</h1>
            <code class="muted">{found?.root}</code>
          </div>
          {mayWrite && (
            <>
              <Button icon={FileUp} onClick={() => picker.current!.click()}>
                Import
              </Button>
              <Button icon={Plus} tone="primary" onClick={() => showCreateDialog()}>
                New notebook
              </Button>
            </>
          )}
          <input
            ref={picker}
            type="file"
            accept=".ipynb,.py,.zip"
            multiple
            hidden
            onChange={({ currentTarget: input }) => {
              void importAll([...input.files!]);
              input.value = "";
            }}
          />
        </div>
        {error && (
          <Notice tone="error" actions={<Button onClick={refresh}>Try again</Button>}>
            {error}
          </Notice>
        )}
        {found && found.notebooks.length > 6 && (
          <input
            type="search"
            aria-label="Filter notebooks"
            placeholder="Filter"
            onInput={(event) => setQuery(event.currentTarget.value)}
          />
        )}
        <ul class="notebooks">
          {matching?.map((notebook) => (
            <NotebookRow
              key={notebook.path}
              {...notebook}
              root={found!.root}
              canDelete={config?.deployment_mode === "personal"}
              canRename={mayWrite}
              onChange={refresh}
            />
          ))}
        </ul>
        {found && (
          <p class="empty">
            {!matching?.length && (query ? "Nothing matches. " : "No notebooks here yet. ")}
            The .ipynb files and <code># %%</code> scripts in this folder open as they are.
            {mayWrite && " Drop one from elsewhere, or a snapshot, on this page to import it."}
          </p>
        )}
      </main>
    </div>
  );
}
