import { plural } from "../ui/format";
import { Ansi } from "./Ansi";
import { DownloadAll } from "./DownloadAll";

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
          <DownloadAll text={text} name="output" />
        </p>
      )}
    </div>
  );
}
