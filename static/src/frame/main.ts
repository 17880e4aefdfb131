/** The script of `frame.html`, the sandboxed page that draws outputs which run code. */
import { decoded } from "../outputs/addresses";
import ansi from "../outputs/ansi.css?inline";
import defaults from "../outputs/html.css?inline";
import { redirectAssets } from "./assets";
import { commManager, receive } from "./comms";
import styles from "./frame.css?inline";
import { imitateLoading } from "./markup";
import { ask, connect, settings } from "./page";
import { OutputList } from "./OutputList";
import { render } from "./render";
import { followContentHeight, measure } from "./size";

function start(): void {
  const sheet = Object.assign(document.createElement("style"), {
    textContent: defaults + ansi + styles,
  });
  document.head.append(sheet);
  const base = document.createElement("base");
  const list = new OutputList(document.body, render);
  redirectAssets();
  imitateLoading();
  addEventListener("click", followLink);
  Object.assign(window, { comm_manager: commManager }); // Where Panel and HoloViews look for it.

  connect(async (message) => {
    if (message.type === "comm") return receive(message.message);
    Object.assign(settings, message.settings);
    document.documentElement.style.colorScheme = settings.colorScheme;
    if (settings.base) document.head.append(Object.assign(base, { href: settings.base }));
    await list.show(message.outputs);
    followContentHeight();
    measure();
  });
}

/** A link must not replace the output. */
function followLink(event: MouseEvent): void {
  const link = event.composedPath().find((node) => node instanceof HTMLAnchorElement);
  const href = link?.getAttribute("href");
  if (event.defaultPrevented || !link || href == null) return;
  if (/^(data|blob|javascript):/i.test(link.href)) return;
  event.preventDefault();
  if (!href.startsWith("#")) void ask("openLink", link.href);
  else document.getElementById(decoded(href.slice(1)))?.scrollIntoView();
}

// Opened outside a sandbox, this page would have the app's origin and must run nothing.
if (window.origin === "null" && parent !== window) start();
