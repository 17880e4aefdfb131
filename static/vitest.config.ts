import { defineConfig } from "vitest/config";

export default defineConfig({
  test: { dir: "tests", setupFiles: ["tests/setup.ts"], maxWorkers: 1, mockReset: true },
});
