import { useEffect, useLayoutEffect, useMemo } from "preact/hooks";
import { CellList } from "../cells/CellList";
import { listenToKeyboard } from "../commands/keyboard";
import { SidePanel } from "../panels/SidePanel";
import { wide } from "../preferences";
import { HOME, linkTo, type NotebookRoute } from "../router";
import { HostContext, type OutputHost } from "../sandbox/host";
import { Notebook, NotebookContext, useNotebook } from "../state/notebook";
import { classes } from "../ui/format";
import { useRunAlerts } from "./alerts";
import { AppView } from "./AppView";
import { Banners, ConnectionBanner } from "./Banners";
import { CascadePrompt } from "./CascadePrompt";
import { ReadView } from "./ReadView";
import { TopBar } from "./TopBar";
import "./notebook.css";

export function NotebookPage({ route }: { route: NotebookRoute }) {
  const notebook = useMemo(() => new Notebook(route), []);
  useEffect(() => () => notebook.close(), [notebook]);
  const loadHost = useMemo(() => hostLoader(notebook), [notebook]);
  useRunAlerts(notebook);
  const mayOnlyRead = notebook.connection.mayOnlyRead.value;
  useLayoutEffect(() => {
    if (mayOnlyRead) location.replace(linkTo("view", route.path));
  }, [mayOnlyRead]);
  const Loaded = { notebook: Workspace, app: AppView, view: ReadView }[route.page];
  return (
    <NotebookContext.Provider value={notebook}>
      <HostContext.Provider value={loadHost}>
        {notebook.loaded.value ? <Loaded /> : <Opening />}
      </HostContext.Provider>
    </NotebookContext.Provider>
  );
}

function hostLoader(notebook: Notebook): () => Promise<OutputHost> {
  let host: Promise<OutputHost>;
  return () =>
    (host ??= import("../sandbox/serverHost").then(({ serverHost }) => serverHost(notebook)));
}

function Workspace() {
  const notebook = useNotebook();
  useLayoutEffect(() => listenToKeyboard(notebook), [notebook]);
  return (
    <div class={classes("workspace", notebook.panel.value && "with-panel")}>
      <TopBar />
      <SidePanel />
      <main class={classes("column", wide.value && "wide")}>
        <Banners />
        <CellList />
      </main>
      <CascadePrompt />
    </div>
  );
}

function Opening() {
  const notebook = useNotebook();
  return (
    <main class="column opening">
      {notebook.connection.state.value.phase === "opening" ? (
        <div class="empty" role="status">
          <progress />
          <p>Opening {notebook.path}</p>
          <p>The first time, its packages are installed, which can take a while.</p>
        </div>
      ) : (
        <ConnectionBanner />
      )}
      <a href={HOME}>All notebooks</a>
    </main>
  );
}
