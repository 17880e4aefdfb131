import { download } from "../ui/download";

/** A link that saves the whole of a text that is shown only in part. */
export function DownloadAll({ text, name }: { text: string; name: string }) {
  return (
    <button class="link" onClick={() => download(new Blob([text]), `${name}.txt`)}>
      Download all
    </button>
  );
}
