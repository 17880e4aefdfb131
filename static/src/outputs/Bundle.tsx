import type { VNode } from "preact";
import { useEffect, useErrorBoundary } from "preact/hooks";
import { fetchOk } from "../api/http";
import { useAsync } from "../ui/hooks";
import { Notice } from "../ui/Notice";
import { Html } from "./Html";
import { ExactJsonTree, JsonTree } from "./JsonTree";
import { Latex, Markdown } from "./Markdown";
import { activeType, HTML, IMAGE, needsSandbox, offeredTypes, pictureUrl } from "./mime";
import type { MimeBundle } from "./mime";
import { PlainText } from "./PlainText";
import { Sandbox } from "./Sandbox";

type Renderer = (content: never, bundle: MimeBundle) => VNode;

/** Richest first. Images are drawn by `Picture`, and the browser fetches them itself. */
const RENDERERS: [RegExp, Renderer | null][] = [
  [
    /^text\/html$/,
    (markup: string, bundle) =>
      needsSandbox(markup) ? <Sandbox bundles={[bundle]} /> : <Html markup={markup} />,
  ],
  [/^text\/markdown$/, (text) => <Markdown text={text} />],
  [/^text\/latex$/, (text) => <Latex text={text} />],
  [IMAGE, null],
  [/^text\/x-json-source$/, (text) => <ExactJsonTree text={text} />],
  [/^application\/([\w.]+\+)?json$/, (value) => <JsonTree value={value} />],
  [/^text\/plain$/, (text) => <PlainText text={text} />],
];

/** A Jupyter MIME bundle. A cell can publish any data, so this is an error boundary. */
export function Bundle({ bundle }: { bundle: MimeBundle }) {
  const [fault, retry] = useErrorBoundary();
  useEffect(() => retry, [bundle.data]);
  if (fault) return <Notice tone="error">This output could not be drawn: {String(fault)}</Notice>;
  return <RichestItem bundle={bundle} />;
}

function RichestItem({ bundle }: { bundle: MimeBundle }) {
  const active = activeType(bundle);
  if (active && active !== HTML) return <Sandbox bundles={[bundle]} />;
  const offered = offeredTypes(bundle);
  for (const [pattern, draw] of RENDERERS) {
    const mime = offered.find((name) => pattern.test(name));
    if (!mime) continue;
    if (!draw) return <Picture mime={mime} bundle={bundle} />;
    if (mime in bundle.data) return draw(bundle.data[mime] as never, bundle);
    return <RemoteItem key={mime} mime={mime} bundle={bundle} draw={draw} />;
  }
  return offered.length ? <p class="output-note">Cannot show {offered.join(", ")}.</p> : null;
}

function RemoteItem({ mime, bundle, draw }: { mime: string; bundle: MimeBundle; draw: Renderer }) {
  const url = bundle.data_urls![mime]!;
  const { value, error } = useAsync(async () => {
    const response = await fetchOk(url);
    return mime.endsWith("json") ? response.json() : response.text();
  }, [url]);
  if (error) return <Notice tone="error">{error}</Notice>;
  return value === undefined ? <p class="output-note">Loading…</p> : draw(value as never, bundle);
}

/** An SVG in an `img` runs no scripts and loads nothing. */
function Picture({ mime, bundle }: { mime: string; bundle: MimeBundle }) {
  const { width, height } = (bundle.metadata[mime] ?? {}) as { width?: number; height?: number };
  return (
    <img
      class="picture"
      src={bundle.data_urls?.[mime] ?? pictureUrl(mime, String(bundle.data[mime]))}
      alt={String(bundle.data["text/plain"] ?? "Image")}
      width={width}
      height={height}
    />
  );
}
