import { useLayoutEffect, useRef } from "preact/hooks";
import { hasOwnColours } from "./colours";
import { typesetInShadow } from "./formulas";
import defaults from "./html.css?inline";
import { resolveFileUrls, useFileUrl } from "./pictures";
import { sanitize } from "./sanitize";

const sheet = new CSSStyleSheet();
sheet.replaceSync(defaults);

/** Sanitised HTML in a shadow root, which keeps its style sheets to itself. */
export function Html({ markup }: { markup: string }) {
  const fileUrl = useFileUrl();
  const host = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    const root = host.current!.shadowRoot ?? host.current!.attachShadow({ mode: "open" });
    root.adoptedStyleSheets = [sheet];
    const content = sanitize(markup, { styleSheets: true });
    resolveFileUrls(content, fileUrl);
    // Outputs define their variables for the page's root, which a shadow tree does not have.
    for (const style of content.querySelectorAll("style")) {
      style.textContent = style.textContent.replace(/:root(?=\s*[,{])/g, ":host");
    }
    root.replaceChildren(content);
    typesetInShadow(root);
    host.current!.classList.toggle("paper", hasOwnColours(root));
  }, [markup, fileUrl]);
  // The content can restyle its shadow host, so an outer box that it cannot style contains it.
  return (
    <div class="contained">
      <div ref={host} />
    </div>
  );
}
