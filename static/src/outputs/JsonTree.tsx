import { useMemo, useState } from "preact/hooks";
import { plural } from "../ui/format";

const PAGE = 100;

export function JsonTree({ value }: { value: unknown }) {
  return (
    <div class="json">
      <JsonNode value={value} depth={0} />
    </div>
  );
}

/** JSON whose integers are too long for a number, and so must be read from its text. */
export function ExactJsonTree({ text }: { text: string }) {
  return <JsonTree value={useMemo(() => JSON.parse(text, keepDigits), [text])} />;
}

function keepDigits(_: string, value: unknown, context?: { source?: string }): unknown {
  const source = context?.source ?? "";
  return /^-?\d{16,}$/.test(source) ? BigInt(source) : value;
}

function JsonNode({ name, value, depth }: { name?: string; value: unknown; depth: number }) {
  const [open, setOpen] = useState(depth < 2);
  const [limit, setLimit] = useState(PAGE);
  const label = name !== undefined && <span class="tok-call">{name}: </span>;
  if (value === null || typeof value !== "object") {
    const colour = typeof value === "string" ? "tok-string" : "tok-literal";
    return (
      <div>
        {label}
        <span class={colour}>
          {typeof value === "string" ? JSON.stringify(value) : String(value)}
        </span>
      </div>
    );
  }
  const entries = Object.entries(value);
  return (
    <details open={open} onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary>
        {label}
        <span class="muted">{plural(entries.length, Array.isArray(value) ? "item" : "key")}</span>
      </summary>
      {open &&
        entries
          .slice(0, limit)
          .map(([key, item]) => <JsonNode key={key} name={key} value={item} depth={depth + 1} />)}
      {entries.length > limit && (
        <button class="link" onClick={() => setLimit(limit + PAGE)}>
          Show more
        </button>
      )}
    </details>
  );
}
