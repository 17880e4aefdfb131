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
  // What the user chose stands until the server has had every change.
  const [chosen, setChosen] = useState<Record<string, unknown>>({});
  useEffect(() => {
    if (!runs.busy.peek()) setChosen({});
  }, [widget]);

  const values = { ...widget?.values, ...chosen };
  function choose(name: string, value: unknown, final: boolean) {
    setChosen({ ...chosen, [name]: value });
    if (final) runs.updateWidget(cell, { [name]: value });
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
              choose={(value, final = true) => choose(control.name, value, final)}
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
  choose: (value: unknown, final?: boolean) => void;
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
