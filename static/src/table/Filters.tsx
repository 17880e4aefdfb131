import { X } from "lucide-preact";
import { useState } from "preact/hooks";
import type { Heading, TableFilter } from "../protocol.generated";
import { Button, IconButton } from "../ui/Button";
import { titleOf } from "./view";

const OPERATORS: Record<TableFilter["op"], string> = {
  eq: "=",
  ne: "≠",
  gt: ">",
  ge: "≥",
  lt: "<",
  le: "≤",
  between: "between",
  contains: "contains",
  is_null: "is null",
  not_null: "is not null",
};

interface Props {
  columns: Heading[];
  filters: TableFilter[];
  onChange: (filters: TableFilter[]) => void;
}

/** A table's row filters. Values are sent as text, since the server knows each column's type. */
export function Filters({ columns, filters, onChange }: Props) {
  const [op, setOp] = useState<TableFilter["op"]>("eq");
  const labelsLast = [...columns].sort((a, b) => Number(a.is_label) - Number(b.is_label));
  return (
    <>
      <form
        onSubmit={(event) => {
          event.preventDefault();
          const fields = Object.fromEntries(new FormData(event.currentTarget));
          onChange([...filters, { ...fields, col: String(fields.col), op }]);
        }}
      >
        <select name="col" aria-label="Column">
          {labelsLast.map(({ name }) => (
            <option value={name}>{titleOf(name)}</option>
          ))}
        </select>
        <select
          aria-label="Comparison"
          onChange={(event) => setOp(event.currentTarget.value as TableFilter["op"])}
        >
          {Object.entries(OPERATORS).map(([name, sign]) => (
            <option value={name}>{sign}</option>
          ))}
        </select>
        {!op.endsWith("null") && <input name="value" aria-label="Value" placeholder="Value" />}
        {op === "between" && <input name="value2" aria-label="Upper value" placeholder="and" />}
        <Button type="submit">Add filter</Button>
      </form>
      {filters.map((filter) => (
        <span class="chip">
          {titleOf(filter.col)} {OPERATORS[filter.op]}{" "}
          {[filter.value, filter.value2].filter((value) => value != null).join(" and ")}
          <IconButton
            icon={X}
            size={12}
            label="Remove filter"
            onClick={() => onChange(filters.filter((other) => other !== filter))}
          />
        </span>
      ))}
    </>
  );
}
