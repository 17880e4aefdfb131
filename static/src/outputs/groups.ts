import type { Display } from "../protocol.generated";
import type { Block } from "../state/output";
import * as mime from "./mime";

/** Neighbouring displays that share a sandboxed frame, as one's script may use another's elements. */
export interface SandboxGroup {
  kind: "sandbox";
  displays: Display[];
}

/** Blocks in the order they are drawn, each with its position among those given. */
export function groupBlocks(blocks: Block[]): [Block | SandboxGroup, number][] {
  const grouped: [Block | SandboxGroup, number][] = [];
  let run: [Block & { kind: "display" }, number][] = [];
  function endRun() {
    const displays = run.map(([block]) => block.display);
    if (!displays.some((display) => placeOf(display) === "sandbox")) grouped.push(...run);
    else grouped.push([{ kind: "sandbox", displays }, run[0]![1]]);
    run = [];
  }
  blocks.forEach((block, position) => {
    if (block.kind === "display" && !mime.offeredTypes(block.display).length) return;
    if (block.kind === "display" && placeOf(block.display) !== "page") {
      run.push([block, position]);
    } else {
      endRun();
      grouped.push([block, position]);
    }
  });
  endRun();
  return grouped;
}

function placeOf(display: Display): "page" | "sandbox" | "either" {
  const type = mime.activeType(display);
  if (!type || display.columns || mime.isPlainWidget(display)) return "page";
  if (type !== mime.HTML) return "sandbox";
  const markup = String(display.data[type] ?? ""); // Large markup has yet to be fetched.
  if (mime.isLoneFrame(markup)) return "page";
  return mime.needsSandbox(markup) ? "sandbox" : "either";
}
