import { readFileSync } from "node:fs";
import { defineConfig, type Plugin } from "vite";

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

export default defineConfig({
  base: "./",
  plugins: [copyPrebuilt()],
  build: {
    outDir: "../strata/static",
    emptyOutDir: true,
    reportCompressedSize: false,
    chunkSizeWarningLimit: 1000,
    license: { fileName: "assets/licenses.md" },
  },
  server: {
    proxy: { "/v1": { target: SERVER, ws: true }, "/assets/prebuilt": SERVER },
  },
});
