import { moveFocus } from "./focus";

interface Props {
  label: string;
  names: readonly string[];
  selected: number;
  onSelect: (index: number) => void;
}

export function Tabs({ label, names, selected, onSelect }: Props) {
  return (
    <div
      class="tabs"
      role="tablist"
      aria-label={label}
      onKeyDown={(event) => moveFocus(event, "ArrowLeft", "ArrowRight")}
    >
      {names.map((name, index) => (
        <button
          type="button"
          role="tab"
          aria-selected={index === selected}
          onClick={() => onSelect(index)}
        >
          {name}
        </button>
      ))}
    </div>
  );
}
