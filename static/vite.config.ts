import { readFileSync } from "node:fs";
import { resolve } from "node:path";
import { build, defineConfig, type InlineConfig, type Plugin, type Rolldown } from "vite";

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
  /** The style sheets that it imports, with their fonts inside. */
  css: string | Uint8Array;
  licenses: string | Uint8Array;
}

/** One classic script: a page without an origin cannot load modules from its server. */
async function buildScript(
  entry: string,
  name: string,
  config: InlineConfig = {},
): Promise<BuiltScript> {
  const [built] = (await build({
    ...config,
    configFile: false,
    logLevel: "error",
    define: { "process.env.NODE_ENV": '"production"' },
    build: {
      write: false,
      // For older browsers, light-dark() would be rewritten to ignore a scheme that a script sets.
      cssTarget: ["chrome123", "firefox120", "safari17.5"],
      copyPublicDir: false,
      lib: { entry, name, formats: ["iife"], cssFileName: "styles" },
      license: { fileName: "licenses.md" },
    },
  })) as Rolldown.RolldownOutput[];
  const file = (wanted: string) =>
    (built!.output.find(({ fileName }) => fileName === wanted) as Rolldown.OutputAsset)?.source;
  return { code: built!.output[0].code, css: file("styles.css"), licenses: file("licenses.md") };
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
      emit("prebuilt/icons.css", (await buildScript("src/widgets/icons.ts", "strataIcons")).css);
      emit("licenses-widgets.md", widgets.licenses);
    },
  };
}

/** Every report holds its fonts, so it gets one format of each, and only Latin text. */
const FEWER_FONTS: InlineConfig["css"] = {
  postcss: {
    plugins: [
      {
        postcssPlugin: "fewer-fonts",
        Once(sheet) {
          sheet.walkDecls("src", (src) => {
            if (/(?<!-latin)-wght-/.test(src.value)) src.parent!.remove();
            else src.value = /url\([^)]*\.woff2\)[^,]*/.exec(src.value)?.[0] ?? src.value;
          });
        },
      },
    ],
  },
};

/** What `strata/interchange/report_writer.py` puts in an exported HTML file. */
function buildReport(): Plugin {
  return {
    name: "build-report",
    async generateBundle() {
      const emit = (name: string, source: string | Uint8Array) =>
        this.emitFile({ type: "asset", fileName: `assets/report/${name}`, source });
      const alias = [
        { find: /^\.(\.\/outputs)?\/maths$/, replacement: resolve("src/report/maths.ts") },
      ];
      const css = FEWER_FONTS;
      const report = await buildScript("src/report/main.tsx", "strataReport", {
        css,
        resolve: { alias },
      });
      const maths = await buildScript("src/outputs/maths.ts", "strataMaths", { css });
      for (const [name, built] of Object.entries({ report, maths })) {
        emit(`${name}.js`, built.code);
        emit(`${name}.css`, built.css);
      }
      emit("licenses.md", `${report.licenses}\n${maths.licenses}`);
    },
  };
}

export default defineConfig({
  base: "./",
  plugins: [copyPrebuilt(), buildSandbox(), buildReport()],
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
