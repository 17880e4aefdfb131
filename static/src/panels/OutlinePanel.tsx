import { FoldButton } from "../cells/FoldButton";
import { useNotebook } from "../state/notebook";
import { Button } from "../ui/Button";
import "./outline.css";

/** The notebook's headings, each of which leads to its cell. */
export default function OutlinePanel() {
  const { cells } = useNotebook();
  const [active, hidden] = [cells.active.value, cells.folds.hidden.value];
  const headed = active.filter((cell) => cell.headings.value.length);
  if (!headed.length) return <p class="empty">Headings in Markdown cells are listed here.</p>;
  const top = Math.min(...headed.map((cell) => cell.level.value));
  const above = active.slice(0, active.indexOf(cells.selected.value!) + 1);
  const current = above.findLast((cell) => cell.headings.value.length && !hidden.has(cell));
  return (
    <>
      <div class="actions start">
        <Button onClick={() => cells.fold(headed, true)}>Fold all</Button>
        <Button onClick={() => cells.fold(headed, false)}>Unfold all</Button>
      </div>
      <ul class="outline" aria-label="Headings">
        {headed
          .filter((cell) => !hidden.has(cell))
          .flatMap((cell) =>
            cell.headings.value.map(({ level, text }, index, all) => (
              <li key={`${cell.id} ${index}`} style={{ "--depth": level - top }}>
                {index === all.findIndex((one) => one.level === cell.level.value) && (
                  <FoldButton cell={cell} />
                )}
                <button
                  class="clipped"
                  aria-current={cell === current}
                  onClick={() => cells.focus(cell)}
                >
                  {text}
                </button>
              </li>
            )),
          )}
      </ul>
    </>
  );
}
