import { createContext } from "preact";
import type { MimeBundle } from "../outputs/mime";
import type { CommMessagePayload, CommSendPayload } from "../protocol.generated";

/**
 * All that outputs which run code need from the page around them. A sandboxed frame fetches
 * nothing from the server itself: it asks its page by `postMessage`, and the page asks this.
 *
 * `serverHost.ts` backs it with a session. A file that works with no server, even from `file://`,
 * backs it with data that it embeds:
 *
 * - `frame` is `{ srcdoc }`, with the text of the built `assets/frame.html`, whose script is inline.
 *   A `srcdoc` inherits the file's Content-Security-Policy, which must therefore allow inline and
 *   `blob:` scripts, and `eval`.
 * - `asset` looks a name up in a table. `strata.interchange.assets.assets_for` says which names a
 *   notebook's outputs need, and where their files are.
 * - `displaysThrough` returns the embedded displays. No item may be left in `data_urls`.
 * - `kernel` and `files` are left out. A widget is then drawn from the state in its own display's
 *   `application/vnd.jupyter.widget-state+json` item, and its comm messages go nowhere.
 */
export interface OutputHost {
  frame: { src: string } | { srcdoc: string };
  /**
   * A module's code or another of its files, or null if there is none. `prebuilt/...` is in the
   * UI's own `assets/`. `strata/environments/assets.py` describes the other names.
   */
  asset(name: string): Promise<Blob | null>;
  /** The displays of a cell and of all above it, in order. Some load libraries for the rest. */
  displaysThrough(cellId: string): MimeBundle[];
  /** Whether to leave out tracebacks and warnings, which quote source. */
  hidesCode: boolean;
  files?: LocalFiles;
  kernel?: KernelLink;
}

/** The files of the notebook's working folder. */
export interface LocalFiles {
  /** The address, ending in a slash, that a frame's relative addresses start from. */
  base(): Promise<string>;
  downloadUrl(path: string): string;
}

/** The way to the comms of live kernels. */
export interface KernelLink {
  /**
   * A widget's models, which are none unless it is live, or the open comms of a target. Listeners
   * hear every message that follows that state.
   */
  sync(what: { model_id: string } | { target_name: string }): Promise<CommState>;
  send(message: CommSendPayload): void;
  /** Returns the function that stops listening. */
  listen(listener: CommListener): () => void;
  /** What to offer for a widget that has no kernel. */
  revive: { label: string; run(cellId: string): void };
}

export interface CommState {
  models: Record<string, SavedModel>;
  messages: CommMessagePayload[];
}

export interface CommListener {
  message(message: CommMessagePayload): void;
  /** These comms have lost their kernel. */
  lost(commIds: string[]): void;
  /** Messages may have been missed. */
  reconnected(): void;
}

/** A widget's traits. Their names and types depend on its class. */
// eslint-disable-next-line @typescript-eslint/no-explicit-any
export type Traits = Record<string, any>;

export interface SavedTraits {
  state: Traits;
  buffers?: { path: (string | number)[]; data: string }[];
}

/** An entry of Jupyter's widget state, version 2, with buffers in base64. */
export interface SavedModel extends SavedTraits {
  model_name: string;
  model_module: string;
  model_module_version: string;
  /** Updates to apply once it is drawn. See `WidgetModel.edits` on the server. */
  strata_edits?: SavedTraits[];
}

/** A function, so that a page with no such outputs loads no host. */
export const HostContext = createContext<() => Promise<OutputHost>>(() =>
  Promise.reject(new Error("This page cannot run outputs.")),
);

/** The id of the cell whose outputs are being drawn. */
export const CellIdContext = createContext("");
