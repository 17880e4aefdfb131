import { HTML, isLoneFrame, isPlainWidget } from "../outputs/mime";
import { PlainWidget } from "../widgets/PlainWidget";
import type { FrameProps } from "./bridge";
import { EmbeddedPage } from "./EmbeddedPage";
import { Frame } from "./Frame";
import "./sandbox.css";

/** Outputs in a sandboxed frame, but for two kinds that are better off without one. */
export function ActiveOutputs(props: FrameProps) {
  const { host, bundles } = props;
  const frame = <Frame {...props} />;
  const only = bundles.length === 1 && bundles[0];
  if (only && isPlainWidget(only)) return <PlainWidget {...{ host, bundle: only, frame }} />;
  const markup = String((only && only.data[HTML]) || "");
  return isLoneFrame(markup) ? <EmbeddedPage {...{ host, markup, frame }} /> : frame;
}
