/** The entry of `prebuilt/widgets.js`, which a sandboxed frame loads for its first widget. */
import baseStyles from "@jupyter-widgets/base/css/index.css?inline";
import { DescriptionView } from "@jupyter-widgets/controls";
import controlStyles from "@jupyter-widgets/controls/css/widgets.css?inline";
import luminoStyles from "@lumino/widgets/style/index.css?inline";
import type { FrameApi, WidgetRenderer } from "../frame/api";
import icons from "./icons.css?inline";
import { FrameManager } from "./manager";
import ownStyles from "./widgets.css?inline";

export function start(api: FrameApi): WidgetRenderer {
  const sheets = [icons, luminoStyles, baseStyles, controlStyles, ownStyles];
  const textContent = sheets.join("\n");
  document.head.append(Object.assign(document.createElement("style"), { textContent }));

  // The stock views typeset only with MathJax 2.
  DescriptionView.prototype.typeset = (element, text) => {
    if (text !== undefined) element.textContent = text;
    void api.typeset(element);
  };
  return new FrameManager(api);
}
