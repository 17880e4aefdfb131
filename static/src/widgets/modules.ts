import * as base from "@jupyter-widgets/base";
import * as controls from "@jupyter-widgets/controls";
import * as algorithm from "@lumino/algorithm";
import * as coreutils from "@lumino/coreutils";
import * as messaging from "@lumino/messaging";
import * as signaling from "@lumino/signaling";
import * as widgets from "@lumino/widgets";
import type { FrameApi } from "../frame/api";
import { outputModule } from "./output";

type Module = Record<string, unknown>;

/** What a JupyterLab extension's entry script defines: a webpack module federation container. */
interface Container {
  init(shared: object): unknown;
  get(name: string): Promise<() => { default?: Plugin | Plugin[] }>;
}

interface Plugin {
  requires?: unknown[];
  optional?: unknown[];
  activate(app: object, ...services: unknown[]): unknown;
}

const VERSIONS: Record<string, string> = { base: "6.0.12", controls: "5.0.13", output: "6.0.12" };
/** Extensions import these for the plugins that are not started here, so stand-ins will do. */
const LAB_PACKAGES = ["application", "apputils", "coreutils", "docregistry", "notebook", "services"]
  .concat("rendermime", "settingregistry", "translation", "ui-components", "mainmenu")
  .map((name) => `@jupyterlab/${name}`);

/**
 * The loader of widgets' modules, from the notebook's environment. It takes a package's classic
 * notebook extension, which is one AMD file, or else its JupyterLab extension.
 */
export class ModuleLoader {
  private readonly builtIn: Record<string, Module>;
  private readonly loaded = new Map<string, Promise<Module>>();
  private readonly shared: Record<string, object> = {};

  constructor(private readonly api: FrameApi) {
    this.builtIn = {
      "@jupyter-widgets/base": base,
      "@jupyter-widgets/controls": controls,
      "@jupyter-widgets/output": outputModule(api),
      "@lumino/algorithm": algorithm,
      "@lumino/coreutils": coreutils,
      "@lumino/messaging": messaging,
      "@lumino/signaling": signaling,
      "@lumino/widgets": widgets,
    };
    const share = (name: string, version: string, module: object) => {
      this.shared[name] = { [version]: { get: async () => () => module, from: "", loaded: 1 } };
    };
    for (const [name, module] of Object.entries(this.builtIn)) {
      share(name, VERSIONS[name.replace("@jupyter-widgets/", "")] ?? "2.99.0", module);
    }
    for (const name of LAB_PACKAGES) share(name, "4.99.0", new Proxy({}, { get: standIn }));
  }

  async load(name: string): Promise<Module> {
    if (Object.hasOwn(this.builtIn, name)) return this.builtIn[name]!;
    if (!this.loaded.has(name)) this.loaded.set(name, this.find(name));
    return this.loaded.get(name)!;
  }

  private async find(name: string): Promise<Module> {
    await this.api.loadLibraries(name);
    // A scoped package's classic extension goes by the last part of its name.
    const path = `nbextensions/${name.split("/").at(-1)}/index.js`;
    const code = await this.api.assetText(path);
    const module = code ? await this.runAmd(code, path) : await this.startLabExtension(name);
    if (!module) throw new Error(`The notebook's environment has no Jupyter extension ${name}.`);
    await this.api.scriptsLoaded(); // Leaflet reads the addresses of its icons from its styles.
    return module;
  }

  /** `define` is not global, or the libraries in other outputs would use it and set no globals. */
  private async runAmd(code: string, path: string): Promise<Module> {
    let definition: unknown[] = [];
    const define = Object.assign((...given: unknown[]) => (definition = given), { amd: {} });
    const signal = path.includes("/anywidget/") ? PatientSignal : AbortSignal;
    new Function("define", "AbortSignal", code)(define, signal);
    const factory = definition.at(-1);
    if (typeof factory !== "function") return factory as Module;
    const module = { uri: this.api.environment + path, exports: {}, config: () => ({}) };
    const special: Module = { module, exports: module.exports, require: this.require };
    const names = (definition.find(Array.isArray) ?? ["require", "exports", "module"]) as string[];
    const imports = await Promise.all(names.map((name) => special[name] ?? this.load(name)));
    return factory(...imports) ?? module.exports;
  }

  private readonly require = (names: string | string[], then?: (...all: Module[]) => void) => {
    if (typeof names === "string") return this.builtIn[names];
    void Promise.all(names.map((name) => this.load(name))).then((modules) => then?.(...modules));
  };

  /** Start the extension's plugins that register widgets, and return what they register. */
  private async startLabExtension(name: string): Promise<Module | undefined> {
    const folder = `labextensions/${name}/`;
    const manifest = await this.api.assetText(`${folder}package.json`);
    if (!manifest) return undefined;
    const { load, extension } = JSON.parse(manifest).jupyterlab._build;
    await this.api.loadScripts(new URL(load, this.api.environment + folder).href);
    const container = (window as { _JUPYTERLAB?: Record<string, Container> })._JUPYTERLAB![name]!;
    await container.init(this.shared);

    const registered: Record<string, unknown> = {};
    const registry = {
      registerWidget: (data: base.IWidgetRegistryData) => (registered[data.name] = data.exports),
    };
    for (const plugin of [(await container.get(extension))().default ?? []].flat()) {
      const tokens = [...(plugin.requires ?? []), ...(plugin.optional ?? [])];
      if (!tokens.includes(base.IJupyterWidgetRegistry)) continue;
      const services = tokens.map((each) =>
        each === base.IJupyterWidgetRegistry ? registry : null,
      );
      await plugin.activate({}, ...services);
    }
    const exports = registered[name];
    return typeof exports === "function" ? exports() : (exports as Module | undefined);
  }
}

/** anywidget gives up on code that takes 2 s to load, as plotly's 5 MB may in a busy browser. */
class PatientSignal extends AbortSignal {
  static override timeout(ms: number): AbortSignal {
    return AbortSignal.timeout(Math.max(ms, 30_000));
  }
}

function standIn(_: object, name: string | symbol): unknown {
  return name === "then" ? undefined : class {};
}
