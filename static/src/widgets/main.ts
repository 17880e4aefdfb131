/** The entry of `prebuilt/widgets.js`, which a sandboxed frame loads for its first widget. */
import icons from "@fortawesome/fontawesome-free/css/fontawesome.min.css?inline";
import oldIconNames from "@fortawesome/fontawesome-free/css/v4-shims.min.css?inline";
import regularFont from "@fortawesome/fontawesome-free/webfonts/fa-regular-400.woff2?inline";
import solidFont from "@fortawesome/fontawesome-free/webfonts/fa-solid-900.woff2?inline";
import baseStyles from "@jupyter-widgets/base/css/index.css?inline";
import { DescriptionView } from "@jupyter-widgets/controls";
import controlStyles from "@jupyter-widgets/controls/css/widgets.css?inline";
import luminoStyles from "@lumino/widgets/style/index.css?inline";
import type { FrameApi, WidgetRenderer } from "../frame/api";
import { FrameManager } from "./manager";
import ownStyles from "./widgets.css?inline";

const face = (weight: number, url: string) =>
  `@font-face { font-family: "Font Awesome 5 Free"; font-weight: ${weight}; src: url(${url}) }`;

export function start(api: FrameApi): WidgetRenderer {
  const fonts = face(400, regularFont) + face(900, solidFont);
  const sheets = [fonts, icons, oldIconNames, luminoStyles, baseStyles, controlStyles, ownStyles];
  const textContent = sheets.join("\n");
  document.head.append(Object.assign(document.createElement("style"), { textContent }));

  // The stock views typeset only with MathJax 2.
  DescriptionView.prototype.typeset = (element, text) => {
    if (text !== undefined) element.textContent = text;
    void api.typeset(element);
  };
  return new FrameManager(api);
}
