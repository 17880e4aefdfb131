import { useNotebook } from "../state/notebook";

/** A collaborator's initial or name. The colour comes from the name, so every tab agrees. */
export function Avatar({ name, named }: { name: string; named?: boolean }) {
  const hue = [...name].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)!) % 360, 7);
  return (
    <span class={named ? "person named" : "person"} style={{ "--hue": hue }}>
      {named ? name : [...name][0]?.toUpperCase()}
    </span>
  );
}

/** The other people in this notebook. Clicking one goes to their cell. */
export function Presence() {
  const notebook = useNotebook();
  return (
    <span class="presence">
      {notebook.collaborators.value.map(({ principal, focused_cell_id }) => (
        <button
          key={principal}
          title={principal}
          aria-label={`Go to ${principal}`}
          onClick={() => notebook.cells.focus(notebook.cells.get(focused_cell_id))}
        >
          <Avatar name={principal} />
        </button>
      ))}
    </span>
  );
}
