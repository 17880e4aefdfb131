import type { assetText, loadScripts, scriptsLoaded } from "./assets";
import type { Comm, fromBase64, receive } from "./comms";
import type { OutputList } from "./OutputList";
import type { ask } from "./page";

/** What a frame lends to the widget manager, which is built apart so that it loads only if used. */
export interface FrameApi {
  ask: typeof ask;
  Comm: typeof Comm;
  receive: typeof receive;
  fromBase64: typeof fromBase64;
  assetText: typeof assetText;
  loadScripts: typeof loadScripts;
  scriptsLoaded: typeof scriptsLoaded;
  /** The address under which the environment's extensions seem to be. */
  environment: string;
  onNewModel(listener: (modelId: string) => void): void;
  /** Run the earlier outputs that load the libraries which a module of this name may need. */
  loadLibraries(name: string): Promise<unknown>;
  newOutputList(container: HTMLElement): OutputList;
  typeset(element: HTMLElement): Promise<void>;
}

export interface WidgetRenderer {
  /** Returns the function that removes the view, or null if it drew nothing. */
  draw(modelId: string, node: HTMLElement, onlyIfLive: boolean): Promise<(() => void) | null>;
}

/** The MIME type of an `Output` widget's stream or error, which is passed on as a bundle. */
export const CONSOLE = "application/vnd.strata.console+json";
