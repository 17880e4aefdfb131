/** Gives an output the libraries that it would find on Jupyter's page. */
import { HTML, JAVASCRIPT, type MimeBundle } from "../outputs/mime";
import { sleep } from "../sleep";
import { ENVIRONMENT, loadScripts, scriptsLoaded } from "./assets";
import { registerCommTarget } from "./comms";
import { ask } from "./page";

/** A large library, which is run only for outputs that mention it. */
const LARGE: [inLibrary: RegExp, inOutput: RegExp][] = [
  [/\bPyViz\b|_bokeh_/, /bokeh|pyviz/i],
  [/\bPlotlyConfig\b/, /plotly/i],
];
const PANEL_START_MS = 150; // Its loader does nothing for the first 100.
const BOKEH_PARTS = ["", "-gl", "-widgets", "-tables"];

const globals = window as {
  Plotly?: unknown;
  Bokeh?: { Panel?: unknown; embed: { kernels: Record<string, unknown> } };
  _bokeh_is_loading?: number;
};
let waiting: Promise<MimeBundle[]> | undefined;
let turn: Promise<unknown> = Promise.resolve();

export function codeOf({ data }: MimeBundle): string {
  return String(data[HTML] ?? data[JAVASCRIPT]);
}

/** Run the earlier outputs that `code` may need, if this frame has not yet. */
export function loadLibraries(code: string, run: (library: MimeBundle) => Promise<void>) {
  const load = async () => {
    const libraries = await (waiting ??= ask("libraries"));
    const isNeeded = (library: MimeBundle) =>
      LARGE.find(([own]) => own.test(codeOf(library)))?.[1].test(code) ?? true;
    waiting = Promise.resolve(libraries.filter((library) => !isNeeded(library)));
    for (const library of libraries.filter(isNeeded)) await run(library).catch(console.warn);
  };
  return (turn = turn.then(load));
}

/** Wait for the scripts that a library's loader has asked for. */
export async function finishLoading({ data }: MimeBundle): Promise<void> {
  if (
    "application/vnd.holoviews_load.v0+json" in data &&
    /_bokeh_/.test(String(data[JAVASCRIPT]))
  ) {
    await sleep(PANEL_START_MS);
  }
  await scriptsLoaded();
}

/**
 * plotly and Panel load their library only the first time in a kernel, and that output is gone
 * once its cell has run again. So load whatever a plot still lacks.
 */
export async function supplyMissing(bundle: MimeBundle): Promise<void> {
  const code = codeOf(bundle);
  const needsPlotly =
    /\bPlotly\.(newPlot|react)\(/.test(code) && !/plotly[\w.-]*\.js|plotly\.js v/.test(code);
  if (needsPlotly && !globals.Plotly) await loadScripts(`${ENVIRONMENT}prebuilt/plotly.min.js`);

  const plot = Object.keys(bundle.data).find((type) => /_exec\.v\d+\+json$/.test(type));
  const version = plot && /"version":\s*"([\w.-]+)"/.exec(code)?.[1];
  if (!plot || !version) return;
  if (!globals.Bokeh && !globals._bokeh_is_loading) {
    const address = (part: string) => `bokeh/release/bokeh${part}-${version}.min.js`;
    await loadScripts(...BOKEH_PARTS.map((part) => `https://cdn.bokeh.org/${address(part)}`));
  }
  if (plot.includes("holoviews") && !globals.Bokeh?.Panel && !globals._bokeh_is_loading) {
    await loadScripts("https://cdn.holoviz.org/panel/0/dist/panel.min.js"); // 0 is any version.
  }
  // Where Bokeh looks for a kernel, for `push_notebook`.
  const id = (bundle.metadata[plot] as { id?: string } | undefined)?.id;
  if (id && globals.Bokeh) globals.Bokeh.embed.kernels[id] = { registerCommTarget };
}
