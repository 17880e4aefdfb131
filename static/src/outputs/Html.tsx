import { useLayoutEffect, useRef } from "preact/hooks";
import defaults from "./html.css?inline";
import { sanitize } from "./sanitize";

const sheet = new CSSStyleSheet();
sheet.replaceSync(defaults);

/** Sanitised HTML in a shadow root, which keeps its style sheets to itself. */
export function Html({ markup }: { markup: string }) {
  const host = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    const root = host.current!.shadowRoot ?? host.current!.attachShadow({ mode: "open" });
    root.adoptedStyleSheets = [sheet];
    root.replaceChildren(sanitize(markup, { styleSheets: true }));
  }, [markup]);
  // The content can restyle its host, but not the box around that, which it cannot paint outside.
  return (
    <div class="contained">
      <div ref={host} />
    </div>
  );
}
