import type { VNode } from "preact";
import { useMemo } from "preact/hooks";
import { useAsync } from "../ui/hooks";
import type { OutputHost } from "./host";

const WITHOUT_ORIGIN = "allow-scripts allow-downloads allow-forms allow-popups";
const WITH_OWN_ORIGIN = `${WITHOUT_ORIGIN} allow-same-origin allow-modals`;

interface Props {
  host: OutputHost;
  markup: string;
  /** Drawn instead if the address is one that this does not handle. */
  frame: VNode;
}

/**
 * An `IFrame`. Inside the sandbox it would have no origin, and an app on another port needs its own
 * for storage and `fetch`. That is safe for any origin but this page's: wherever the frame goes on
 * this server, what a notebook made is served with a sandbox of its own.
 */
export function EmbeddedPage({ host, markup, frame }: Props) {
  const given = useMemo(
    () => new DOMParser().parseFromString(markup, "text/html").querySelector("iframe")!,
    [markup],
  );
  const address = given.getAttribute("src")?.trim() ?? "";
  const isLocal = !/^([a-z][\w+.-]*:|[/\\])/i.test(address);
  const base = useAsync(() => (isLocal ? host.files?.base() : undefined), [isLocal, markup]);
  if (isLocal && base.loading) return null;
  if (isLocal && !base.value) return <p class="output-note">{address} is not available here.</p>;

  const url = URL.parse(address, isLocal ? base.value : location.href);
  if (!url || !/^https?:$/.test(url.protocol)) return frame;
  if (isLocal ? !url.href.startsWith(base.value!) : url.origin === location.origin) return frame;
  // Browsers show no PDF in a sandbox. The server sandboxes any other file that has such a name.
  const isPdf = isLocal && /\.pdf$/i.test(url.pathname);
  const length = (name: "width" | "height") =>
    given.style[name] || given.getAttribute(name)?.replace(/^\d+$/, "$&px");
  return (
    <iframe
      class="sandbox paper embedded"
      title={given.title || "Embedded page"}
      src={url.href}
      sandbox={isPdf ? undefined : isLocal ? WITHOUT_ORIGIN : WITH_OWN_ORIGIN}
      allow="fullscreen; clipboard-write"
      referrerpolicy="strict-origin"
      style={{ width: length("width"), height: length("height") }}
    />
  );
}
