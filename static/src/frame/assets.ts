/**
 * Serves libraries from the page, in place of the network. An element that is given the address of
 * one gets a `blob:` address instead, and still reports the one that it was given.
 */
import { decoded } from "../outputs/addresses";
import { ask } from "./page";

/** Where the environment's extensions seem to be, so that they can find their other files. */
export const ENVIRONMENT = "https://environment.invalid/";

const NAMES: [RegExp, string][] = [
  [/^environment\.invalid\/(.+)/, "$1"],
  [/^cdn\.bokeh\.org\/bokeh\/.+|^cdn\.holoviz\.org\/panel\/.+/, "$&"],
  [
    /^(?:cdn\.jsdelivr\.net\/npm|unpkg\.com)\/+(vega(?:-lite|-embed)?)(@[^/]*)?(\/build\/\1(\.min)?\.js)?$/,
    "prebuilt/$1.min.js",
  ],
  [/^cdn\.plot\.ly\/plotly-(latest|[\d.]+)(\.min)?(\.js)?$/, "prebuilt/plotly.min.js"],
  [/^.+\/font-awesome\/4[\d.]+\/css\/font-awesome(\.min)?\.css$/, "prebuilt/icons.css"],
];
const CSS_URL = /url\(\s*["']?([^"')]+)["']?\s*\)/g;

const blobUrls = new Map<string, Promise<string | null>>();
const givenAddresses = new WeakMap<Element, string>();
const loading = new Set<Promise<unknown>>();
let scriptsInLine = 0;
let line: Promise<unknown> = Promise.resolve();

export function assetName(address: string): string | undefined {
  const bare = /^(?:https?:)?\/\/([^?#]+)/.exec(address)?.[1];
  const rule = bare && NAMES.find(([pattern]) => pattern.test(bare));
  return rule ? decoded(bare.replace(...rule)) : undefined;
}

export async function assetText(name: string): Promise<string | undefined> {
  return (await ask("asset", name))?.text();
}

const loadedScripts = new Map<string, Promise<void>>();

/** Run each script, once and in order. */
export async function loadScripts(...addresses: string[]): Promise<void> {
  const load = (src: string) =>
    new Promise<void>((resolve, reject) => {
      const script = Object.assign(document.createElement("script"), { async: false, src });
      script.onload = () => resolve();
      script.onerror = () => reject(new Error(`${assetName(src) ?? src} could not be loaded`));
      document.head.append(script);
    });
  for (const each of addresses) if (!loadedScripts.has(each)) loadedScripts.set(each, load(each));
  await Promise.all(addresses.map((each) => loadedScripts.get(each)));
}

/** Resolves once the scripts that are served from here have run, and their styles apply. */
export async function scriptsLoaded(): Promise<void> {
  while (loading.size) await Promise.all(loading);
}

export function redirectAssets(): void {
  redirect(HTMLScriptElement, "src");
  redirect(HTMLLinkElement, "href");
  redirect(HTMLImageElement, "src");

  const { fetch } = window;
  window.fetch = async (input, options) => {
    const name = assetName(input instanceof Request ? input.url : String(input));
    const blob = name && (await ask("asset", name));
    return blob ? new Response(blob) : fetch(input, options);
  };

  // Extensions add their styles as text, with the addresses of their icons and fonts in it.
  new MutationObserver((changes) => {
    for (const node of changes.flatMap(({ addedNodes }) => [...addedNodes])) {
      if (!(node instanceof HTMLStyleElement && node.textContent.includes(ENVIRONMENT))) continue;
      const given = node.textContent;
      node.textContent = given.replace(CSS_URL, (all) =>
        all.includes(ENVIRONMENT) ? "none" : all,
      );
      track(inlineUrls(given, ENVIRONMENT).then((css) => (node.textContent = css)));
    }
  }).observe(document.head, { childList: true });
}

function redirect({ prototype }: { prototype: HTMLElement }, attribute: "src" | "href"): void {
  const { get } = Object.getOwnPropertyDescriptor(prototype, attribute)!;
  const { setAttribute } = Element.prototype;

  function assign(element: HTMLElement, address: string): void {
    const name = assetName(address);
    const isScript = element instanceof HTMLScriptElement;
    // A script that follows one from here must not overtake it.
    if (!name && !(isScript && scriptsInLine)) {
      givenAddresses.delete(element);
      return setAttribute.call(element, attribute, address);
    }
    givenAddresses.set(element, address);
    const found = name ? blobUrl(name, address) : null;
    const finish = async () => {
      const url = await found;
      if (givenAddresses.get(element) !== address) return;
      if (url) for (const check of ["integrity", "crossorigin"]) element.removeAttribute(check);
      // What the environment lacks may still be on its CDN.
      const fallback = address.startsWith(ENVIRONMENT) ? "blob:missing" : address;
      setAttribute.call(element, attribute, url ?? fallback);
      if (isScript && url && element.isConnected) track(ended(element));
    };
    if (!isScript) return void finish();
    scriptsInLine++;
    track((line = line.then(finish).finally(() => scriptsInLine--)));
  }

  Object.defineProperty(prototype, attribute, {
    get(this: HTMLElement) {
      return givenAddresses.get(this) ?? get!.call(this);
    },
    set(this: HTMLElement, address: unknown) {
      assign(this, String(address));
    },
  });
  prototype.setAttribute = function (name, value) {
    if (name.toLowerCase() === attribute) assign(this, String(value));
    else setAttribute.call(this, name, value);
  };
}

function track(work: Promise<unknown>): void {
  loading.add(work);
  void work.finally(() => loading.delete(work));
}

/** Resolves when an element has loaded, or has failed to. */
export function ended(element: HTMLElement): Promise<unknown> {
  return new Promise((resolve) => {
    for (const type of ["load", "error"]) element.addEventListener(type, resolve);
  });
}

function blobUrl(name: string, address: string): Promise<string | null> {
  async function make() {
    let blob = await ask("asset", name);
    if (blob && name.endsWith(".css")) {
      blob = new Blob([await inlineUrls(await blob.text(), address)], { type: "text/css" });
    } else if (blob && /\.m?js$/.test(name)) {
      blob = blob.slice(0, blob.size, "text/javascript;charset=utf-8");
    }
    return blob && URL.createObjectURL(blob);
  }
  if (!blobUrls.has(name)) blobUrls.set(name, make());
  return blobUrls.get(name)!;
}

async function inlineUrls(css: string, base: string): Promise<string> {
  const urls = new Map<string, string>();
  const resolve = async ([, given]: RegExpExecArray) => {
    const address = URL.parse(given!, base)?.href ?? "";
    const name = /^#|\.css\b/.test(given!) ? undefined : assetName(address);
    if (name) urls.set(given!, (await blobUrl(name, address)) ?? address);
  };
  await Promise.all([...css.matchAll(CSS_URL)].map(resolve));
  return css.replace(CSS_URL, (all, given) => (urls.has(given) ? `url(${urls.get(given)})` : all));
}
