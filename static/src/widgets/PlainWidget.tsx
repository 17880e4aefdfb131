import type { VNode } from "preact";
import { useEffect, useState } from "preact/hooks";
import { Html } from "../outputs/Html";
import { modelIdOf, type MimeBundle } from "../outputs/mime";
import { PlainText } from "../outputs/PlainText";
import type { OutputHost, SavedModel, Traits } from "../sandbox/host";
import { storedModels, storedVersionOf } from "../sandbox/items";
import "./plain.css";

type Models = Record<string, SavedModel>;

interface Props {
  host: OutputHost;
  bundle: MimeBundle;
  /** Drawn instead if the widget turns out to be more than this can draw. */
  frame: VNode;
}

/**
 * A widget that is only text and progress bars, as tqdm's is. Many cells may have one, so it is
 * drawn in the page, sanitised, and spared a frame with the widget manager in it.
 */
export function PlainWidget({ host, bundle, frame }: Props) {
  const id = modelIdOf(bundle);
  const shown = useModels(host, bundle);
  if (!shown) return null;
  if (!(shown.id in shown.models))
    return <PlainText text={String(bundle.data["text/plain"] ?? "")} />;
  // While the next inner bar's state is on its way, the last one keeps its place.
  return draw(shown.models, shown.id) ?? (shown.id === id ? frame : null);
}

function useModels({ kernel }: OutputHost, bundle: MimeBundle) {
  const id = modelIdOf(bundle);
  const [shown, setShown] = useState<{ id: string; models: Models } | null>(null);
  useEffect(() => {
    let [models, isCurrent]: [Models, boolean] = [{}, true];
    async function load() {
      const live = (await kernel?.sync({ model_id: id }))?.models;
      models = live && id in live ? live : await storedModels(bundle).catch(() => ({}));
      if (isCurrent) setShown({ id, models });
    }
    const stop = kernel?.listen({
      message({ content }) {
        const [commId, data] = [String(content.comm_id), content.data as Traits | undefined];
        const model = Object.hasOwn(models, commId) && models[commId];
        if (!model || !data?.state) return;
        models = { ...models, [commId]: { ...model, state: { ...model.state, ...data.state } } };
        if (["children", "layout", "style"].some((name) => name in data.state)) void load();
        else setShown({ id, models });
      },
      lost() {},
      reconnected: load,
    });
    void load();
    return () => {
      isCurrent = false;
      stop?.();
    };
  }, [id, storedVersionOf(bundle)]);
  return shown;
}

/** A Layout's traits are CSS properties. None of these can take a widget out of its box. */
const LAYOUT =
  /^(align|justify|flex|border|min|max|overflow|margin|padding|width|height|display|visibility)/;

/** Null if some part needs the widget manager. */
function draw(models: Models, reference: string, depth = 0): VNode | null {
  const named = (name: unknown) => models[String(name).replace("IPY_MODEL_", "")];
  const model = named(reference);
  if (!model) return <></>; // It was closed.
  const { state, model_name: name } = model;
  if (depth > 20 || state._dom_classes?.length || state.orientation === "vertical") return null;
  const layout = Object.entries(named(state.layout)?.state ?? {});
  const set = layout.filter(([trait, value]) => value && LAYOUT.test(trait));
  const style = Object.fromEntries(
    set.map(([trait, value]) => [trait.replaceAll("_", "-"), value]),
  );
  const label = state.description && <span class="muted">{state.description}</span>;
  let content;
  if (name === "HBoxModel" || name === "VBoxModel") {
    content = (state.children as string[]).map((child) => draw(models, child, depth + 1));
    if (content.includes(null)) return null;
  } else if (name === "HTMLModel" && !/<(iframe|object|embed|style)\b/i.test(state.value)) {
    content = <Html markup={String(state.value)} />;
  } else if (name === "FloatProgressModel" || name === "IntProgressModel") {
    const { value, min, max, bar_style } = state;
    const colour = { "--bar": named(state.style)?.state.bar_color };
    const tone = ["success", "warning", "danger"].find((each) => each === bar_style);
    content = <progress class={tone} style={colour} value={value - min} max={max - min || 1} />;
  } else {
    return null;
  }
  return (
    <div class={`plain-widget plain-${name}`} style={style}>
      {label}
      {content}
    </div>
  );
}
