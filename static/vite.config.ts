import { readFileSync } from "node:fs";
import { build, defineConfig, type Plugin, type Rolldown } from "vite";

const SERVER = process.env.STRATA_SERVER ?? "http://127.0.0.1:8765";

/** Their makers' own builds: copying them takes milliseconds, where bundling takes a minute. */
const PREBUILT = [
  "plotly.js-dist-min/plotly.min.js",
  "vega/build/vega.min.js",
  "vega-lite/build/vega-lite.min.js",
  "vega-embed/build/vega-embed.min.js",
  "swagger-ui-dist/swagger-ui-bundle.js",
  "swagger-ui-dist/swagger-ui.css",
];

function copyPrebuilt(): Plugin {
  return {
    name: "copy-prebuilt",
    generateBundle() {
      for (const path of PREBUILT) {
        this.emitFile({
          type: "asset",
          fileName: `assets/prebuilt/${path.split("/").at(-1)}`,
          source: readFileSync(new URL(`node_modules/${path}`, import.meta.url)),
        });
      }
    },
  };
}

interface BuiltScript {
  code: string;
  licenses: string | Uint8Array;
}

/** One classic script: a page without an origin cannot load modules from its server. */
async function buildScript(entry: string, name: string): Promise<BuiltScript> {
  const [built] = (await build({
    configFile: false,
    logLevel: "error",
    define: { "process.env.NODE_ENV": '"production"' },
    build: {
      write: false,
      // For older browsers, light-dark() would be rewritten to ignore a scheme that a script sets.
      cssTarget: ["chrome123", "firefox120", "safari17.5"],
      copyPublicDir: false,
      lib: { entry, name, formats: ["iife"] },
      license: { fileName: "licenses.md" },
    },
  })) as Rolldown.RolldownOutput[];
  const licenses = built!.output.find(({ fileName }) => fileName === "licenses.md");
  return { code: built!.output[0].code, licenses: (licenses as Rolldown.OutputAsset).source };
}

/** The sandboxed page, with its script inline so that an export can embed it, and its widgets. */
function buildSandbox(): Plugin {
  return {
    name: "build-sandbox",
    async generateBundle() {
      const emit = (name: string, source: string | Uint8Array) =>
        this.emitFile({ type: "asset", fileName: `assets/${name}`, source });
      const frame = await buildScript("src/frame/main.ts", "strataFrame");
      const script = frame.code.replace(/<(?=\/?script|!--)/gi, "\\x3c");
      const head = '<!doctype html><html lang="en"><meta charset="utf-8"><title>Output</title>';
      emit("frame.html", `${head}<body><script>${script}</script></body></html>`);
      const widgets = await buildScript("src/widgets/main.ts", "strataWidgets");
      emit("prebuilt/widgets.js", widgets.code);
      emit("licenses-widgets.md", widgets.licenses);
    },
  };
}

export default defineConfig({
  base: "./",
  plugins: [copyPrebuilt(), buildSandbox()],
  build: {
    outDir: "../strata/static",
    emptyOutDir: true,
    reportCompressedSize: false,
    chunkSizeWarningLimit: 1000,
    license: { fileName: "assets/licenses.md" },
  },
  server: {
    proxy: { "/v1": { target: SERVER, ws: true }, "^/(assets/(prebuilt|frame)|files-)": SERVER },
  },
});
