import type { FunctionComponent } from "preact";
import { Html } from "../outputs/Html";
import { useNotebook } from "../state/notebook";
import { classes } from "../ui/format";
import { CHOICES } from "./choices";
import { CONTAINERS } from "./containers";
import { DISPLAYS } from "./displays";
import { INPUTS } from "./inputs";
import type { Traits, WidgetModel } from "./models";
import { SLIDERS } from "./sliders";
import "./widgets.css";

export interface ViewProps {
  model: WidgetModel;
  traits: Traits;
  /** The traits of its Style model. */
  look: Traits;
}

/** Views by the name of their model, less its "Model". */
export type Views = Record<string, FunctionComponent<ViewProps>>;

const VIEWS: Views = { ...SLIDERS, ...INPUTS, ...CHOICES, ...DISPLAYS, ...CONTAINERS };
const SELF_LABELLED = new Set(["Button", "ToggleButton", "Checkbox", "FileUpload"]);

/**
 * ipywidgets' own controls, drawn by us. The stock views run HTML unsanitised, so each output would
 * need a sandboxed frame with megabytes of script in it, even for one progress bar.
 */
export function Widget({ id }: { id: string }) {
  const { widgets, readOnly } = useNotebook();
  const model = widgets.get(id);
  if (!model) return null;
  const traits = model.traits.value;
  const name = String(traits._model_name).replace(/Model$/, "");
  const View = String(traits._model_module).startsWith("@jupyter-widgets/") && VIEWS[name];
  if (!View) {
    return (
      <p class="output-note">
        Strata cannot draw the widget {name} from {traits._model_module}.
      </p>
    );
  }
  const look = widgets.get(traits.style)?.traits.value ?? {};
  const isContainer = name in CONTAINERS;
  const description = !SELF_LABELLED.has(name) && traits.description;
  return (
    <fieldset
      class={classes("widget", `widget-${name}`)}
      style={layoutStyle(widgets.get(traits.layout)?.traits.value ?? {})}
      title={traits.tooltip || undefined}
      aria-label={description || undefined}
      disabled={!isContainer && (traits.disabled || readOnly)}
    >
      {description && (
        <div class="widget-description" style={{ width: look.description_width || undefined }}>
          {traits.description_allow_html ? <Html markup={description} /> : description}
        </div>
      )}
      <View model={model} traits={traits} look={look} />
    </fieldset>
  );
}

/** A Layout's traits are CSS properties. None of them can take a widget out of its box. */
const LAYOUT =
  /^(align|justify|grid|flex|border|min|max|object|overflow|margin|padding|width|height|display|visibility|order)/;

function layoutStyle(layout: Traits): Record<string, string> {
  const set = Object.entries(layout).filter(([name, value]) => value && LAYOUT.test(name));
  return Object.fromEntries(set.map(([name, value]) => [name.replaceAll("_", "-"), value]));
}
