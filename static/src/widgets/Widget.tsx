import { Html } from "../outputs/Html";
import { useNotebook } from "../state/notebook";
import { classes } from "../ui/format";
import { CHOICES } from "./choices";
import { CONTAINERS } from "./containers";
import { DISPLAYS } from "./displays";
import { INPUTS } from "./inputs";
import type { Traits } from "./models";
import { SLIDERS } from "./sliders";
import type { RenderBundle, Views } from "./view";
import "./widgets.css";

const VIEWS: Views = { ...SLIDERS, ...INPUTS, ...CHOICES, ...DISPLAYS, ...CONTAINERS };
const SELF_LABELLED = new Set(["Button", "ToggleButton", "Checkbox", "FileUpload"]);

/**
 * A standard ipywidgets control, in our own view. The stock views run HTML unsanitised, so each output would
 * need a sandboxed frame with megabytes of script in it, even for one progress bar.
 */
export function Widget({ id, renderBundle }: { id: string; renderBundle: RenderBundle }) {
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
  const styleTraits = widgets.get(traits.style)?.traits.value ?? {};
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
        <div
          class="widget-description"
          style={{ width: styleTraits.description_width || undefined }}
        >
          {traits.description_allow_html ? <Html markup={description} /> : description}
        </div>
      )}
      <View
        model={model}
        traits={traits}
        styleTraits={styleTraits}
        renderChild={(child) => <Widget key={child} id={child} renderBundle={renderBundle} />}
        renderBundle={renderBundle}
      />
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
