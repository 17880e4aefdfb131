import { useNotebook } from "../state/notebook";

/** Each name has its own colour, the same in every tab. */
export function Person({ name, named }: { name: string; named?: boolean }) {
  const hue = [...name].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)!) % 360, 7);
  return (
    <span class={named ? "person named" : "person"} style={{ "--hue": hue }}>
      {named ? name : [...name][0]?.toUpperCase()}
    </span>
  );
}

/** The others in this notebook. Choosing one goes to their cell. */
export function Presence() {
  const notebook = useNotebook();
  return (
    <span class="presence">
      {notebook.others.value.map(({ principal, focused_cell_id }) => (
        <button
          key={principal}
          title={principal}
          aria-label={`Go to ${principal}`}
          onClick={() => notebook.focus(notebook.cell(focused_cell_id))}
        >
          <Person name={principal} />
        </button>
      ))}
    </span>
  );
}
