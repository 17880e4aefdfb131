import { useState } from "preact/hooks";
import type { Traits } from "./models";
import type { ViewProps, Views } from "./view";

/** How a slider's positions stand for its trait. */
interface Scale {
  trait: "value" | "index";
  min: number;
  max: number;
  step: number | "any";
  toPosition?: (value: number) => number;
  toValue?: (position: number) => number;
  readout: (value: number) => string;
}

/** The usual d3-format specifiers: a precision with `f`, `e`, `g` or `%`. */
function formatted(value: number, format = ""): string {
  const [, digits, style] = /\.(\d{1,2})([feg%])/.exec(format) ?? [];
  const precision = Number(digits);
  if (style === "f") return value.toFixed(precision);
  if (style === "e") return value.toExponential(precision);
  if (style === "%") return `${(value * 100).toFixed(precision)}%`;
  return style === "g" ? value.toPrecision(precision || 1) : String(value);
}

function linear({ min, max, step, readout_format }: Traits): Scale {
  const readout = (value: number) => formatted(value, readout_format);
  return { trait: "value", min, max, step: step ?? "any", readout };
}

function logarithmic(traits: Traits): Scale {
  return {
    ...linear(traits),
    toPosition: (value) => Math.log(value) / Math.log(traits.base),
    toValue: (position) => traits.base ** position,
  };
}

function options({ _options_labels: labels }: Traits): Scale {
  return { trait: "index", min: 0, max: labels.length - 1, step: 1, readout: (at) => labels[at] };
}

/** Makes a slider view. A range slider has two values, and so two handles. */
function slider(scaleOf: (traits: Traits) => Scale) {
  return function Slider({ model, traits }: ViewProps) {
    const { trait, toPosition = Number, toValue = Number, readout, ...limits } = scaleOf(traits);
    const [dragged, setDragged] = useState<number[] | null>(null);
    const values: number[] = dragged ?? [traits[trait]].flat();

    function move(handle: number, position: number, released: boolean) {
      const [low = -Infinity, high = Infinity] = [values[handle - 1], values[handle + 1]];
      const moved = values.with(handle, Math.min(high, Math.max(low, toValue(position))));
      const send = released || traits.continuous_update;
      setDragged(send ? null : moved);
      if (send) model.set({ [trait]: moved.length > 1 ? moved : moved[0] });
    }

    return (
      <>
        {values.map((value, handle) => (
          <input
            type="range"
            class={traits.orientation}
            aria-label={traits.description}
            {...limits}
            value={toPosition(value)}
            onInput={(event) => move(handle, event.currentTarget.valueAsNumber, false)}
            onChange={(event) => dragged && move(handle, event.currentTarget.valueAsNumber, true)}
          />
        ))}
        {traits.readout && <output>{values.map(readout).join(" – ")}</output>}
      </>
    );
  };
}

export const SLIDERS: Views = {
  IntSlider: slider(linear),
  FloatSlider: slider(linear),
  IntRangeSlider: slider(linear),
  FloatRangeSlider: slider(linear),
  FloatLogSlider: slider(logarithmic),
  SelectionSlider: slider(options),
  SelectionRangeSlider: slider(options),
};
