import { useEffect, useState } from "preact/hooks";
import { Traceback } from "../outputs/Traceback";
import type { Widget, WidgetDescriptor } from "../protocol.generated";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { asText } from "../ui/format";
import { toast } from "../ui/toasts";
import "./controls.css";

/** The controls that a widget cell declares. */
export function Controls({ cell }: { cell: Cell }) {
  const { widget, error } = cell.view.value;
  const { runs } = useNotebook();
  const [editing, setEditing] = useState<Record<string, unknown>>({});
  // Sent values are shown in place of the server's until the runs that they started have ended.
  const [sent, setSent] = useState<Record<string, unknown>>({});
  const idle = runs.idle.value;
  useEffect(() => {
    if (idle) setSent({});
  }, [idle]);

  const values = { ...widget?.values, ...sent, ...editing };
  function choose(name: string, value: unknown, committed: boolean) {
    setEditing(committed ? {} : { [name]: value });
    if (!committed) return;
    setSent({ ...sent, [name]: value });
    runs.updateWidget(cell, { [name]: value });
  }

  if (!widget?.descriptors.length && !error) return null;
  return (
    <div class="outputs">
      <ControlList
        descriptors={widget?.descriptors ?? []}
        {...{ values, choose }}
        revert={() => setEditing({})}
      />
      {error && <Traceback text={error} />}
    </div>
  );
}

interface ListProps extends Widget {
  choose: (name: string, value: unknown, committed: boolean) => void;
  revert: () => void;
}

export function ControlList({ descriptors, values, choose, revert }: ListProps) {
  return (
    <div class="controls">
      {descriptors.map((control) => (
        <label key={control.name}>
          <span>{control.name}</span>
          <Control
            {...control}
            value={Object.hasOwn(values, control.name) ? values[control.name] : control.default}
            choose={(value, committed = true) => choose(control.name, value, committed)}
            revert={revert}
          />
        </label>
      ))}
    </div>
  );
}

type Props = WidgetDescriptor & {
  value: unknown;
  choose: (value: unknown, committed?: boolean) => void;
  /** Drop what was typed, and show the value in use again. */
  revert: () => void;
};

function Control({ name, kind, params, value, choose, revert }: Props) {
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
          onChange={({ currentTarget: input }) => {
            if (input.value && input.checkValidity()) return choose(input.valueAsNumber);
            toast(`${name} is unchanged. ${input.validationMessage || "Enter a number."}`, {
              failed: true,
            });
            revert();
          }}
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
