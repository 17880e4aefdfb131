// Draws one output that needs scripts, inside the sandbox of src/outputs/Sandbox.tsx.
// A classic script, because a page without an origin cannot load modules from its server.

const RENDERERS = {
  html(markup) {
    // Unlike innerHTML, writing runs the scripts, in order.
    document.open();
    document.write(`<!doctype html><body>${markup}`);
    document.close();
  },

  async plotly(figure) {
    await load("plotly.min.js");
    const layout = { height: 450, ...figure.layout };
    const config = { responsive: true, displaylogo: false, ...figure.config };
    await window.Plotly.newPlot(addStage(), { ...figure, layout, config });
  },

  async vega(spec) {
    await load("vega.min.js", "vega-lite.min.js", "vega-embed.min.js");
    const actions = { export: true, source: false, compiled: false, editor: false };
    await window.vegaEmbed(addStage(), spec, { actions, renderer: "svg" });
  },
};

function load(...files) {
  const loadOne = (file) =>
    new Promise((onload, reject) => {
      const onerror = () => reject(new Error(`Could not load ${file}`));
      const properties = { src: `prebuilt/${file}`, async: false, onload, onerror };
      document.head.append(Object.assign(document.createElement("script"), properties));
    });
  return Promise.all(files.map(loadOne));
}

function addStage() {
  const stage = document.body.appendChild(document.createElement("div"));
  stage.style.cssText = "width: 100%; box-sizing: border-box";
  return stage;
}

function fitToContent() {
  const style = document.createElement("style");
  style.textContent =
    "html { overflow-y: hidden } body { margin: 0; display: flow-root; font: 14px/1.5 system-ui }";
  document.head.prepend(style);
  const root = document.documentElement;
  new ResizeObserver(() => {
    const scrollbar = innerHeight - root.clientHeight;
    parent.postMessage({ height: Math.ceil(root.getBoundingClientRect().height) + scrollbar }, "*");
  }).observe(root);
}

async function draw({ source, data }) {
  if (source !== parent) return;
  removeEventListener("message", draw);
  try {
    await RENDERERS[data.renderer](data.content);
  } catch (error) {
    document.body.textContent = `This output could not be drawn: ${error.message}`;
  }
  fitToContent();
}

// Opened outside a sandbox, this page would have the app's origin and must run nothing.
if (window.origin === "null") {
  addEventListener("message", draw);
  addEventListener("DOMContentLoaded", () => parent.postMessage({ ready: true }, "*"));
}
