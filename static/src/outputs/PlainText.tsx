import { download } from "../ui/download";
import { plural } from "../ui/format";
import { Ansi } from "./Ansi";

const MAX_CHARACTERS = 50_000;

export function PlainText({ text }: { text: string }) {
  return (
    <div>
      <pre class="console">
        <Ansi text={text.slice(0, MAX_CHARACTERS)} />
      </pre>
      {text.length > MAX_CHARACTERS && (
        <p class="output-note">
          <span>{plural(text.length - MAX_CHARACTERS, "more character")} not shown.</span>
          <button class="link" onClick={() => download(new Blob([text]), "output.txt")}>
            Download all
          </button>
        </p>
      )}
    </div>
  );
}
