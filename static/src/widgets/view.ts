import type { FunctionComponent, VNode } from "preact";
import type { Display } from "../protocol.generated";
import type { Traits, WidgetModel } from "./models";

export type RenderBundle = (bundle: Pick<Display, "data" | "metadata">) => VNode;

/** What the view of a widget is given. */
export interface ViewProps {
  model: WidgetModel;
  traits: Traits;
  /** The traits of the widget's Style model. */
  styleTraits: Traits;
  /** Containers hold widgets and outputs, whose components import the views and so are passed in. */
  renderChild: (id: string) => VNode;
  renderBundle: RenderBundle;
}

/** Views by the name of their model, without the "Model" suffix. */
export type Views = Record<string, FunctionComponent<ViewProps>>;
