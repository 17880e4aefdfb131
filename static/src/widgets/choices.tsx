import { useId } from "preact/hooks";
import { Button } from "../ui/Button";
import type { ViewProps, Views } from "./view";

/** A dropdown, or a list of `rows` lines. With a list of indexes it takes several choices. */
function Select({ model, traits }: ViewProps) {
  const multiple = Array.isArray(traits.index);
  const chosen = [traits.index].flat();
  return (
    <select
      aria-label={traits.description}
      multiple={multiple}
      size={traits.rows}
      onChange={({ currentTarget: { selectedOptions } }) => {
        const indexes = [...selectedOptions].map((option) => Number(option.value));
        model.set({ index: multiple ? indexes : indexes[0] });
      }}
    >
      {traits.index === null && <option hidden selected />}
      {traits._options_labels.map((label: string, index: number) => (
        <option value={index} selected={chosen.includes(index)}>
          {label}
        </option>
      ))}
    </select>
  );
}

function RadioButtons({ model, traits }: ViewProps) {
  const group = useId();
  return (
    <div class={traits.orientation === "horizontal" ? "widget-row" : "widget-column"}>
      {traits._options_labels.map((label: string, index: number) => (
        <label>
          <input
            type="radio"
            name={group}
            checked={index === traits.index}
            onChange={() => model.set({ index })}
          />
          {label}
        </label>
      ))}
    </div>
  );
}

function ToggleButtons({ model, traits }: ViewProps) {
  return (
    <div class="widget-row">
      {traits._options_labels.map((label: string, index: number) => (
        <Button
          title={traits.tooltips?.[index]}
          aria-pressed={index === traits.index}
          onClick={() => model.set({ index })}
        >
          {label}
        </Button>
      ))}
    </div>
  );
}

export const CHOICES: Views = {
  Dropdown: Select,
  Select,
  SelectMultiple: Select,
  RadioButtons,
  ToggleButtons,
};
