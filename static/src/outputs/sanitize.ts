import DOMPurify from "dompurify";

DOMPurify.addHook("afterSanitizeAttributes", (node) => {
  // A link must not replace the notebook, or get a handle on it.
  if (node.matches("a, area")) {
    node.setAttribute("target", "_blank");
    node.setAttribute("rel", "noopener noreferrer");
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
    FORBID_TAGS: ["form", "dialog", ...(styleSheets ? [] : ["style"])],
    FORBID_ATTR: ["popover", "popovertarget", "autofocus", ...(styleSheets ? [] : ["class"])],
    SANITIZE_NAMED_PROPS: !styleSheets,
  })!;
}
