import { useEffect, useState } from "preact/hooks";
import { Traceback } from "../outputs/Traceback";
import type { WidgetDescriptor } from "../protocol.generated";
import type { Cell } from "../state/cell";
import { asText } from "../ui/format";
import "./controls.css";

/** The controls that a widget cell declares. */
export function Controls({ cell }: { cell: Cell }) {
  const { widget, error } = cell.view.value;
  const { runs } = cell.notebook;
  const [held, setHeld] = useState<Record<string, unknown>>({});
  // A change stands in for the server's value until the runs that carry it have ended.
  const [sent, setSent] = useState<Record<string, unknown>>({});
  const idle = runs.idle.value;
  useEffect(() => {
    if (idle) setSent({});
  }, [idle]);

  const values = { ...widget?.values, ...sent, ...held };
  function choose(name: string, value: unknown, released: boolean) {
    setHeld(released ? {} : { [name]: value });
    if (!released) return;
    setSent({ ...sent, [name]: value });
    runs.updateWidget(cell, { [name]: value });
  }

  if (!widget?.descriptors.length && !error) return null;
  return (
    <div class="outputs">
      <div class="controls">
        {widget?.descriptors.map((control) => (
          <label key={control.name}>
            <span>{control.name}</span>
            <Control
              {...control}
              value={values[control.name] ?? control.default}
              choose={(value, released = true) => choose(control.name, value, released)}
            />
          </label>
        ))}
      </div>
      {error && <Traceback text={error} />}
    </div>
  );
}

type Props = WidgetDescriptor & {
  value: unknown;
  choose: (value: unknown, released?: boolean) => void;
};

function Control({ name, kind, params, value, choose }: Props) {
  const { min, max, step } = params as Record<string, number | undefined>;
  const options = (params.options ?? []) as unknown[];
  switch (kind) {
    case "slider":
      return (
        <span class="slider">
          <input
            type="range"
            aria-label={name}
            {...{ min, max, step: step ?? "any" }}
            value={Number(value)}
            onInput={(event) => choose(event.currentTarget.valueAsNumber, false)}
            onChange={(event) => choose(event.currentTarget.valueAsNumber)}
          />
          <output>{Number(Number(value).toPrecision(12))}</output>
        </span>
      );
    case "number":
      return (
        <input
          type="number"
          {...{ min, max, step: step ?? "any" }}
          value={String(value ?? "")}
          onInput={(event) => choose(event.currentTarget.value, false)}
          onChange={({ currentTarget: input }) =>
            input.value && input.reportValidity() && choose(input.valueAsNumber)
          }
        />
      );
    case "dropdown":
      return (
        <select onChange={(event) => choose(options[event.currentTarget.selectedIndex])}>
          {options.map((option) => (
            <option selected={option === value}>{asText(option)}</option>
          ))}
        </select>
      );
    case "checkbox":
      return (
        <input
          type="checkbox"
          checked={Boolean(value)}
          onChange={(event) => choose(event.currentTarget.checked)}
        />
      );
    case "text":
      return (
        <input
          value={String(value ?? "")}
          onInput={(event) => choose(event.currentTarget.value, false)}
          onChange={(event) => choose(event.currentTarget.value)}
        />
      );
  }
}
