/** What a page and its sandboxed frame say to each other. The page trusts none of it. */
import type { MimeBundle } from "../outputs/mime";
import type { CommMessagePayload, CommSendPayload } from "../protocol.generated";
import type { CommState } from "./host";

export interface FrameOutput {
  /** The same for as long as it shows the same. */
  key: number;
  bundle: MimeBundle;
}

/** What a frame may ask. */
export interface PageServices {
  asset(name: string): Promise<Blob | null>;
  /** The earlier outputs that load libraries. */
  libraries(): Promise<MimeBundle[]>;
  widget(modelId: string): Promise<CommState & { live: boolean }>;
  listenToTarget(name: string): Promise<CommMessagePayload[]>;
  send(message: CommSendPayload): void;
  /** Markup, with formulas as MathML. */
  typeset(text: string, kind: "markdown" | "latex" | "text"): Promise<string>;
  openLink(url: string): void;
  resize(height: number): void;
}

export interface FrameSettings {
  colorScheme: string;
  base: string | null;
  hidesCode: boolean;
}

export type ToFrame =
  | { type: "show"; settings: FrameSettings; outputs: FrameOutput[] }
  | { type: "comm"; message: CommMessagePayload }
  | { type: "reply"; id: number; value?: unknown; error?: string };

export type ToPage =
  { type: "ready" } | { type: "call"; id: number; name: keyof PageServices; args: unknown[] };
