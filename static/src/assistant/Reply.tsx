import { Marked } from "marked";
import { useLayoutEffect, useRef } from "preact/hooks";
import { sanitize } from "../outputs/sanitize";
import "../outputs/prose.css";

const escapeHtml = (textContent: string) =>
  Object.assign(document.createElement("span"), { textContent }).outerHTML;

// Prompt injection can make a model leak data through an image URL, so a reply loads nothing.
const parser = new Marked({
  renderer: { html: ({ text }) => escapeHtml(text), image: ({ raw }) => escapeHtml(raw) },
});

export function Reply({ text }: { text: string }) {
  const host = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    const content = sanitize(parser.parse(text, { async: false }));
    content.querySelectorAll("img, video, audio, svg, input, [style]").forEach((n) => n.remove());
    host.current!.replaceChildren(content);
  }, [text]);
  return <div class="prose contained" ref={host} />;
}
