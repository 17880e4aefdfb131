import { diffLines } from "diff";
import "./comparison.css";

interface Side {
  title: string;
  text: string;
}

/** Two texts side by side, with the lines that only one has marked. */
export function Comparison({ left, right }: { left: Side; right: Side }) {
  const parts = diffLines(left.text, right.text, { timeout: 100, ignoreNewlineAtEof: true });
  const column = ({ title, text }: Side, own: "added" | "removed") => (
    <figure>
      <figcaption>{title}</figcaption>
      <pre>
        {parts?.map((part) => {
          if (part[own]) return <mark class={own}>{part.value}</mark>;
          return part.added || part.removed ? null : part.value;
        }) ?? text}
      </pre>
    </figure>
  );
  return (
    <div class="comparison">
      {column(left, "removed")}
      {column(right, "added")}
    </div>
  );
}
