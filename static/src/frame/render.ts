/** Draws a MIME bundle inside the frame. */
import { render as renderNode, h } from "preact";
import { Ansi } from "../outputs/Ansi";
import { hasOwnColours } from "../outputs/colours";
import * as mime from "../outputs/mime";
import { withoutSource } from "../outputs/withoutSource";
import { consoleText } from "../state/terminal";
import { CONSOLE, type FrameApi, type WidgetRenderer } from "./api";
import { assetText, ENVIRONMENT, loadScripts, scriptsLoaded } from "./assets";
import { Comm, fromBase64, NEW_MODEL, receive } from "./comms";
import { codeOf, finishLoading, loadLibraries, supplyMissing } from "./libraries";
import { announceLoad, runMarkup } from "./markup";
import { OutputList, type Render } from "./OutputList";
import { ask, settings } from "./page";

/* eslint-disable @typescript-eslint/no-explicit-any -- These libraries are loaded as scripts. */
const globals = window as any;
const prebuilt = (...names: string[]) =>
  loadScripts(...names.map((name) => `${ENVIRONMENT}prebuilt/${name}`));

export const render: Render = async (bundle, node) => {
  const { data } = bundle;
  const type = mime.activeType(bundle);
  if (type === mime.WIDGET_VIEW) return (await drawWidget(bundle, node)) ?? drawInert(bundle, node);
  if (!type) return drawInert(bundle, node);
  node.classList.add("paper");
  if (mime.PLOTLY.test(type)) return drawPlotly(data[type], node);
  if (mime.VEGA.test(type)) return drawVega(data[type], node);
  if (type === mime.JAVASCRIPT || /<script\b/i.test(codeOf(bundle))) {
    await loadLibraries(codeOf(bundle), runHidden);
    await supplyMissing(bundle);
  }
  await run(bundle, node);
  if (type !== mime.HTML || mime.needsSandbox(codeOf(bundle))) return;
  node.classList.toggle("paper", hasOwnColours(node));
  await typeset(node);
};

async function run(bundle: mime.MimeBundle, element: HTMLElement): Promise<void> {
  if (mime.HTML in bundle.data) {
    await runMarkup(codeOf(bundle), element);
  } else {
    // In a block, so that the code can declare an `element` of its own.
    new Function("element", `{${codeOf(bundle)}\n}`).call(element, element);
    announceLoad();
  }
  await finishLoading(bundle);
}

function runHidden(library: mime.MimeBundle): Promise<void> {
  const node = Object.assign(document.createElement("div"), { hidden: true });
  document.body.prepend(node);
  return run(library, node);
}

async function drawPlotly(figure: any, node: HTMLElement) {
  if (!globals.Plotly) await prebuilt("plotly.min.js");
  const layout = { height: 450, ...figure.layout };
  const config = { responsive: true, displaylogo: false, ...figure.config };
  const stage = node.appendChild(document.createElement("div"));
  await globals.Plotly.newPlot(stage, { ...figure, layout, config });
  return () => globals.Plotly.purge(stage);
}

async function drawVega(spec: unknown, node: HTMLElement) {
  await prebuilt("vega.min.js", "vega-lite.min.js", "vega-embed.min.js");
  const actions = { export: true, source: false, compiled: false, editor: false };
  const stage = node.appendChild(document.createElement("div"));
  stage.style.cssText = "width: 100%; box-sizing: border-box";
  const chart = await globals.vegaEmbed(stage, spec, { actions, renderer: "svg" });
  return () => chart.finalize();
}

let widgets: Promise<WidgetRenderer> | undefined;

async function drawWidget(bundle: mime.MimeBundle, node: HTMLElement) {
  widgets ??= prebuilt("widgets.js").then(() => globals.strataWidgets.start(api));
  // ipympl's canvas is blank without a kernel, and it sends a picture for that case.
  const hasPicture = Object.keys(bundle.data).some((type) => mime.IMAGE.test(type));
  return (await widgets).draw(mime.modelIdOf(bundle), node, hasPicture);
}

/** The types that run no code. Only an `Output` widget, or a widget with no state, has these. */
async function drawInert({ data, metadata }: mime.MimeBundle, node: HTMLElement): Promise<void> {
  const picture = Object.keys(data).find((type) => mime.IMAGE.test(type));
  const prose = (["markdown", "latex"] as const).find((kind) => `text/${kind}` in data);
  if (CONSOLE in data) {
    const { name, text } = data[CONSOLE] as { name: string; text: string };
    drawText(settings.hidesCode ? withoutSource(text) : text, node, name);
  } else if (prose) {
    node.innerHTML = await ask("typeset", String(data[`text/${prose}`]), prose);
  } else if (picture) {
    const size = (metadata[picture] ?? {}) as { width?: number; height?: number };
    const image = Object.assign(new Image(size.width, size.height), { className: "picture" });
    image.alt = String(data["text/plain"] ?? "Image");
    image.src = mime.pictureUrl(picture, String(data[picture]));
    node.append(image);
    await image.decode();
  } else if ("application/json" in data) {
    drawText(JSON.stringify(data["application/json"], null, 2), node);
  } else if ("text/plain" in data) {
    drawText(String(data["text/plain"]), node);
  }
}

function drawText(text: string, node: HTMLElement, stream = "stdout"): void {
  const { lines } = consoleText(text.replace(/\n$/, ""));
  const ansi = h(Ansi, { text: lines.join("\n") });
  if (text) renderNode(h("pre", { class: `console ${stream}` }, ansi), node);
}

async function typeset(element: HTMLElement): Promise<void> {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  const nodes: Text[] = [];
  while (walker.nextNode()) nodes.push(walker.currentNode as Text);
  const replace = async (node: Text) => {
    if (!/\$[^]+\$|\\[([]|\\begin/.test(node.data)) return;
    if (node.parentElement!.closest("pre, code, style, script, textarea, svg, math")) return;
    const markup = await ask("typeset", node.data, "text");
    node.replaceWith(document.createRange().createContextualFragment(markup));
  };
  await Promise.all(nodes.map(replace));
}

const api: FrameApi = {
  ...{ ask, Comm, receive, fromBase64, assetText, loadScripts, scriptsLoaded, typeset },
  environment: ENVIRONMENT,
  onNewModel: (listener) => addEventListener(NEW_MODEL, (e) => listener((e as CustomEvent).detail)),
  loadLibraries: (name) => loadLibraries(name, runHidden),
  newOutputList: (container) => new OutputList(container, render),
};
