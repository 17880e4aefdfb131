/** The JSON in an exported report, as `strata/interchange/report_writer.py` writes it. */
import type { Display, Widget } from "../protocol.generated";

export interface Report {
  name: string;
  hides_code: boolean;
  cells: ReportCell[];
  /** Data URLs, by the path that Markdown gives. */
  pictures: Record<string, string>;
}

export interface ReportCell {
  id: string;
  language: string;
  label: string;
  source: string;
  /** Why its outputs may not be what its source gives now, if they may not. */
  caveat: string;
  outputs: ReportOutput[];
  /** What the file could not hold. */
  notes: string[];
}

export type ReportOutput =
  | { kind: "stdout" | "stderr" | "error"; text: string }
  | { kind: "controls"; controls: Widget }
  | ReportDisplay;

export interface ReportDisplay {
  kind: "display";
  display: Display;
  /** By MIME type: the key of a picture that is in the script-free page instead. */
  figures: Record<string, string>;
  /** The values that are compressed instead: the keys to each under `data`, and its file. */
  large: [keys: string[], name: string][];
}

/** One of the compressed files in the report, or null if it has none of that name. */
export type Unpack = (name: string) => Promise<Blob | null>;
