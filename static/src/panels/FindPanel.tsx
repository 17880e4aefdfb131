import { useComputed, useSignal } from "@preact/signals";
import { CaseSensitive, ChevronDown, ChevronUp, Regex, WholeWord } from "lucide-preact";
import { useEffect, useRef } from "preact/hooks";
import { matchesIn, pattern, replaced, search, type Match } from "../editor/search";
import type { ChangeReply } from "../protocol.generated";
import type { Cell } from "../state/cell";
import { useNotebook } from "../state/notebook";
import { Button, IconButton } from "../ui/Button";
import { plural } from "../ui/format";
import { isEnter } from "../ui/keys";
import { Notice } from "../ui/Notice";
import { toastOnError } from "../ui/toasts";
import "./find.css";

const MAX_LISTED = 200;
const CONTEXT = 24;
const OPTIONS = [
  { name: "matchCase", label: "Match case", icon: CaseSensitive },
  { name: "wholeWord", label: "Whole word", icon: WholeWord },
  { name: "regex", label: "Regular expression", icon: Regex },
] as const;

type CellMatch = Match & { cell: Cell };

/** Find and replace in the source of every cell, folded ones and inactive variants included. */
export default function FindPanel() {
  const { cells, structure } = useNotebook();
  const field = useRef<HTMLInputElement>(null);
  const replacement = useSignal("");
  const place = useSignal<{ cell: Cell; from: number } | null>(null);
  const matches = useComputed((): CellMatch[] => {
    const wanted = pattern.value;
    if (!(wanted instanceof RegExp)) return [];
    return cells.all.value.flatMap((cell) =>
      matchesIn(cell.draft.text.value, wanted).map((match) => ({ ...match, cell })),
    );
  });
  useEffect(() => {
    field.current!.focus();
    field.current!.select();
  }, []);

  const [found, wanted] = [matches.value, pattern.value];
  const index = found.findIndex((m) => m.cell === place.value?.cell && m.from === place.value.from);

  function show(match: CellMatch | undefined) {
    place.value = match ?? null;
    if (match) cells.reveal(match.cell, match);
  }

  /** The first match at or after a place, going round to the top. */
  function firstFrom(cell: Cell | null, from: number) {
    const order = new Map(cells.all.peek().map((each, at) => [each, at]));
    const isLater = (match: CellMatch) =>
      match.cell === cell ? match.from >= from : !cell || order.get(match.cell)! > order.get(cell)!;
    return matches.peek().find(isLater) ?? matches.peek()[0];
  }

  function step(by: 1 | -1) {
    const start = index < 0 ? firstFrom(cells.selected.peek(), 0) : null;
    if (start && by > 0) show(start);
    else show(found.at(((start ? found.indexOf(start) : index) + by) % found.length));
  }

  function replaceOne() {
    const match = found[index];
    if (!match || !(wanted instanceof RegExp)) return step(1);
    const old = match.cell.draft.text.peek();
    const text = replaced(old, wanted, replacement.peek(), search.peek().regex, match.from);
    match.cell.draft.edit(text);
    show(firstFrom(match.cell, Math.max(match.to, match.from + 1) + text.length - old.length));
  }

  async function replaceAll() {
    if (!(wanted instanceof RegExp)) return;
    await structure.save([...new Set(found.map(({ cell }) => cell))]);
    const edits = cells.all.peek().flatMap((cell) => {
      const { source: old, hash: base_hash } = cell.draft.base.peek();
      const source = replaced(old, wanted, replacement.peek(), search.peek().regex);
      return source === old || cell.draft.dirty.peek()
        ? []
        : { cell_id: cell.id, source, base_hash };
    });
    const done = `Replaced ${found.length.toLocaleString()} in ${plural(edits.length, "cell")}`;
    if (edits.length) await structure.rewrite<ChangeReply>("/rewrite", { edits }, () => done);
  }

  const onEnter = (act: (event: KeyboardEvent) => void) => (event: KeyboardEvent) => {
    if (isEnter(event)) act(event);
  };
  const total = found.length.toLocaleString();
  return (
    <>
      <div class="find-row">
        <input
          ref={field}
          aria-label="Find"
          placeholder="Find"
          spellcheck={false}
          value={search.value.text}
          onInput={({ currentTarget }) =>
            (search.value = { ...search.peek(), text: currentTarget.value })
          }
          onKeyDown={onEnter(({ shiftKey }) => step(shiftKey ? -1 : 1))}
        />
        {OPTIONS.map(({ name, ...button }) => (
          <IconButton
            {...button}
            aria-pressed={search.value[name]}
            onClick={() => (search.value = { ...search.peek(), [name]: !search.peek()[name] })}
          />
        ))}
      </div>
      <input
        aria-label="Replace with"
        placeholder={search.value.regex ? "Replace with, where $1 is a group" : "Replace with"}
        spellcheck={false}
        value={replacement.value}
        onInput={({ currentTarget }) => (replacement.value = currentTarget.value)}
        onKeyDown={onEnter(replaceOne)}
      />
      <div class="find-row">
        <Button disabled={!found.length} onClick={replaceOne}>
          Replace
        </Button>
        <Button disabled={!found.length} onClick={() => toastOnError(replaceAll())}>
          Replace all
        </Button>
        <output class="muted clipped">
          {wanted && (index < 0 ? `${total} found` : `${index + 1} of ${total}`)}
        </output>
        <IconButton icon={ChevronUp} label="Previous match" onClick={() => step(-1)} />
        <IconButton icon={ChevronDown} label="Next match" onClick={() => step(1)} />
      </div>
      {wanted instanceof Error && <Notice tone="error">{wanted.message}</Notice>}
      <ul class="found" aria-label="Matches">
        {found.slice(0, MAX_LISTED).map((match, at) => (
          <li>
            {match.cell !== found[at - 1]?.cell && <p class="muted clipped">{match.cell.label}</p>}
            <button class="clipped" aria-current={at === index} onClick={() => show(match)}>
              <Excerpt {...match} />
            </button>
          </li>
        ))}
      </ul>
      {found.length > MAX_LISTED && <p class="muted">The first {MAX_LISTED} are listed.</p>}
    </>
  );
}

function Excerpt({ cell, from, to }: CellMatch) {
  const text = cell.draft.text.value;
  const before = text.slice(Math.max(0, from - CONTEXT), from).split("\n");
  return (
    <code>
      {before.at(-1)!.replace(/^[\s\udc00-\udfff]+/, "")}
      <mark>{text.slice(from, Math.min(to, from + 200))}</mark>
      {text.slice(to, to + 200).split("\n")[0]}
    </code>
  );
}
