import * as output from "@jupyter-widgets/output";
import { CONSOLE, type FrameApi } from "../frame/api";
import type { OutputList } from "../frame/OutputList";
import type { MimeBundle } from "../outputs/mime";
import type { Traits } from "../sandbox/host";

/** The `Output` widget, whose view each front end supplies. The kernel fills its `outputs`. */
export function outputModule(api: FrameApi) {
  class OutputView extends output.OutputView {
    declare private list?: OutputList;

    override render() {
      this.el.classList.add("jupyter-widgets", "widget-output");
      this.list = api.newOutputList(this.el);
      // Scripts and charts need their elements to be in the document.
      void this.displayed.then(() => {
        this.listenTo(this.model, "change:outputs", this.showOutputs);
        this.showOutputs();
      });
    }

    override remove() {
      void this.list?.show([]);
      return super.remove();
    }

    private showOutputs() {
      const outputs: Traits[] = this.model.get("outputs") ?? [];
      void this.list!.show(
        outputs.map((one) => ({ key: JSON.stringify(one), bundle: bundleOf(one) })),
      );
    }
  }
  return { ...output, OutputView };
}

function bundleOf({ output_type, name, text, traceback, data, metadata }: Traits): MimeBundle {
  if (output_type === "error") return bundleOf({ name: "stderr", text: traceback.join("\n") });
  if (data) return { data, metadata: metadata ?? {} };
  return { data: { [CONSOLE]: { name, text: [text ?? ""].flat().join("") } }, metadata: {} };
}
