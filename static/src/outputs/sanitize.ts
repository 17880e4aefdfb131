import DOMPurify from "dompurify";

DOMPurify.addHook("afterSanitizeAttributes", (node) => {
  // A link must not replace the notebook, or get a handle on it.
  if (node.matches("a, area")) {
    node.setAttribute("target", "_blank");
    node.setAttribute("rel", "noopener noreferrer");
  }
  // xarray's icons refer to drawings in the same output. No other document may be brought in.
  if (node.localName !== "use") return;
  for (const name of ["href", "xlink:href"]) {
    if (!node.getAttribute(name)?.startsWith("#")) node.removeAttribute(name);
  }
});

/**
 * Markup from a notebook, without anything that runs, submits, or opens over the page. Style
 * sheets are only safe in a shadow root, where they cannot restyle the app.
 */
export function sanitize(markup: string, { styleSheets = false } = {}): DocumentFragment {
  return DOMPurify.sanitize(markup, {
    RETURN_DOM_FRAGMENT: true,
    FORCE_BODY: true,
    ADD_TAGS: styleSheets ? ["use"] : [],
    FORBID_TAGS: ["form", "dialog", ...(styleSheets ? [] : ["style"])],
    FORBID_ATTR: ["popover", "popovertarget", "autofocus", ...(styleSheets ? [] : ["class"])],
    SANITIZE_NAMED_PROPS: !styleSheets,
  })!;
}
