import Anser from "anser";
import { classes } from "../ui/format";
import "./ansi.css";

/** The sixteen named colours follow the theme; the others are exact. */
function colour(name: string | null, exact: string | null): string | undefined {
  if (!name) return undefined;
  if (name === "ansi-truecolor") return `rgb(${exact})`;
  if (!name.startsWith("ansi-palette-")) return `var(--${name.replace("bright-", "")})`;
  const index = Number(name.slice("ansi-palette-".length));
  const { fg } = Anser.ansiToJson(`\x1b[38;5;${index}mx`).at(-1)!;
  // IPython's palette is made for a light page.
  return `color-mix(in oklab, rgb(${fg}), var(--text) var(--ansi-lift))`;
}

export function Ansi({ text }: { text: string }) {
  if (!text.includes("\x1b")) return <>{text}</>;
  const pieces = Anser.ansiToJson(text, { use_classes: true, remove_empty: true });
  return (
    <>
      {pieces.map(({ content, fg, bg, fg_truecolor, bg_truecolor, decorations }) => (
        <span
          class={classes(...decorations.map((name) => `ansi-${name}`), bg && "ansi-filled")}
          style={bg ? { "--fill": colour(bg, bg_truecolor) } : { color: colour(fg, fg_truecolor) }}
        >
          {content}
        </span>
      ))}
    </>
  );
}
