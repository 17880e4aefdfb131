/** Runs HTML that was written for a page of its own, or for Jupyter's. */
import { assetName, ended } from "./assets";

const RUNNABLE = /^(|module|(text|application)\/(java|ecma)script)$/i;
const LONE_IMPORT = /^\s*import\s*["']([^"']+)["'];?\s*$/;

let loadListeners: [string, EventListenerOrEventListenerObject][] = [];

/** Put the markup in `node`, and run its scripts in order. */
export async function runMarkup(markup: string, node: HTMLElement): Promise<void> {
  const parsed = new DOMParser().parseFromString(markup, "text/html");
  for (const { name, value } of parsed.body.attributes) document.body.setAttribute(name, value);
  // A picture or style sheet starts to load as it is adopted, so its address is redirected first.
  const linked = [...parsed.querySelectorAll("link[href], img[src]")].flatMap((element) => {
    const attribute = element.localName === "img" ? "src" : "href";
    const address = element.getAttribute(attribute)!;
    if (!assetName(address)) return [];
    element.removeAttribute(attribute);
    return [() => element.setAttribute(attribute, address)];
  });
  node.append(...parsed.head.childNodes, ...parsed.body.childNodes);
  linked.forEach((link) => link());

  for (const inert of node.querySelectorAll("script")) {
    // plotly asks for MathJax with every figure, and the figure would wait for the network.
    if (/\/mathjax\//i.test(inert.src) && /Plotly\./.test(markup) && !/\$.+\$/.test(markup))
      continue;
    const script = document.createElement("script");
    const imported = LONE_IMPORT.exec(inert.textContent)?.[1];
    if (imported && assetName(imported)) {
      script.src = imported;
    } else {
      for (const { name, value } of inert.attributes) script.setAttribute(name, value);
      script.textContent = inert.textContent;
    }
    const blocks = RUNNABLE.test(script.type) && !script.noModule && !inert.hasAttribute("async");
    const loaded = blocks && script.src ? ended(script) : null;
    inert.replaceWith(script);
    await loaded;
  }
  announceLoad();
}

/** The frame loaded before any output came, so outputs get these as their own scripts end. */
export function imitateLoading(): void {
  for (const target of [window, document] as EventTarget[]) {
    const add = target.addEventListener.bind(target);
    target.addEventListener = (type, listener, options) => {
      const isLoad = type === "DOMContentLoaded" || (type === "load" && target === window);
      if (isLoad && listener) loadListeners.push([type, listener]);
      else add(type, listener, options);
    };
  }
  document.write = document.writeln = (...parts) => {
    const written = document.createRange().createContextualFragment(parts.join(""));
    if (document.currentScript) document.currentScript.before(written);
    else document.body.append(written);
  };
}

export function announceLoad(): void {
  const listeners = loadListeners.toSorted(
    ([a], [b]) => Number(a === "load") - Number(b === "load"),
  );
  if (window.onload) listeners.push(["load", window.onload as EventListener]);
  [loadListeners, window.onload] = [[], null];
  for (const [type, listener] of listeners) {
    const target = new EventTarget(); // Which reports a listener's error, and goes on.
    target.addEventListener(type, listener);
    target.dispatchEvent(new Event(type));
  }
}
