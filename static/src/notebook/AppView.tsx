import { SunMoon } from "lucide-preact";
import { displayStatus } from "../cells/CellStatus";
import { Controls } from "../cells/Controls";
import { CellOutputs } from "../outputs/CellOutputs";
import { CellProse } from "../outputs/Markdown";
import { toggleTheme } from "../preferences";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { IconButton } from "../ui/Button";
import { ConnectionBanner } from "./Banners";

/** The notebook for its readers: prose, controls and outputs, without code. */
export function AppView() {
  const notebook = useNotebook();
  return (
    <main class="column app-view">
      <header>
        <h1>{notebook.settings.name}</h1>
        <IconButton icon={SunMoon} label="Switch light and dark" onClick={toggleTheme} />
      </header>
      <div class="banners">
        <ConnectionBanner />
      </div>
      {notebook.cells.active.value.map((cell) => (
        <AppCell key={cell.id} cell={cell} />
      ))}
    </main>
  );
}

function AppCell({ cell }: { cell: Cell }) {
  const view = cell.view.value;
  if (view.annotations.app_hidden) return null;
  if (view.language === "markdown") return <CellProse cell={cell} />;
  if (view.language === "widget") return <Controls cell={cell} />;
  const outdated = displayStatus(view) === "stale" && cell.output.shown.value.blocks.length > 0;
  return (
    <>
      <CellOutputs cell={cell} />
      {outdated && <p class="output-note">This result is out of date.</p>}
    </>
  );
}
