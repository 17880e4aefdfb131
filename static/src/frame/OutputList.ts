import type { MimeBundle } from "../outputs/mime";

/** Draws into a node that is in the document. It may return a function that undoes that. */
export type Render = (bundle: MimeBundle, node: HTMLElement) => Promise<(() => void) | void>;

interface Entry {
  key: unknown;
  node: HTMLElement;
  dispose?: (() => void) | void;
}

/** Outputs in a container: a frame's own, or an `Output` widget's. Only changed ones are redrawn. */
export class OutputList {
  private entries: Entry[] = [];
  private wanted: { key: unknown; bundle: MimeBundle }[] = [];
  private drawing = Promise.resolve();

  constructor(
    private readonly container: HTMLElement,
    private readonly render: Render,
  ) {}

  /** One at a time and in order, since a script may need what came before it. */
  show(outputs: { key: unknown; bundle: MimeBundle }[]): Promise<void> {
    this.wanted = outputs;
    return (this.drawing = this.drawing.then(() => this.draw(this.wanted)));
  }

  private async draw(outputs: OutputList["wanted"]): Promise<void> {
    for (const gone of this.entries.splice(outputs.length)) remove(gone);
    for (const [index, { key, bundle }] of outputs.entries()) {
      const old = this.entries[index];
      if (old && old.key === key) continue;
      const node = Object.assign(document.createElement("div"), { className: "output" });
      const entry: Entry = (this.entries[index] = { key, node });
      // Keeping the old height until the new output is there keeps the page still.
      if (old) node.style.minHeight = `${old.node.offsetHeight}px`;
      if (old) old.node.after(node);
      else this.container.append(node);
      if (old) remove(old);
      try {
        entry.dispose = await this.render(bundle, node);
      } catch (error) {
        const reason = error instanceof Error ? error.message : String(error);
        const textContent = `This output could not be drawn: ${reason}`;
        node.append(
          Object.assign(document.createElement("pre"), { textContent, className: "error" }),
        );
      }
      node.style.minHeight = "";
    }
  }
}

function remove({ node, dispose }: Entry): void {
  try {
    dispose?.();
  } finally {
    node.remove();
  }
}
