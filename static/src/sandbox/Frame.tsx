import { dequal } from "dequal";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import * as mime from "../outputs/mime";
import { theme } from "../preferences";
import { classes } from "../ui/format";
import { Bridge, type FrameProps } from "./bridge";
import { storedVersionOf, versionOf } from "./items";
import type { ToPage } from "./messages";

const MAX_HEIGHT = 100_000;

/**
 * Outputs that need scripts. Without `allow-same-origin` the frame has no origin: it cannot reach
 * this page or its storage, and the server refuses it. All it can do is what `Bridge` offers.
 */
export function Frame({ host, cellId, bundles }: FrameProps) {
  const types = bundles.map((bundle) => mime.activeType(bundle)!);
  const [height, setHeight] = useState(() => firstHeight(types));
  const [isDisconnected, setDisconnected] = useState(false);
  const [, setRestarts] = useState(0);
  const element = useRef<HTMLIFrameElement>(null);
  const bridge = useRef<Bridge | null>(null);
  const generation = useRef(0);

  const before = useRef(bundles);
  if (needsNewFrame(before.current, bundles, isDisconnected)) generation.current++;
  before.current = bundles;

  const hasWidgets = types.includes(mime.WIDGET_VIEW);
  const scheme = !hasWidgets ? "light" : theme.value === "system" ? "light dark" : theme.value;
  const show = useRef(() => {});
  show.current = () => bridge.current?.show(bundles, scheme);

  useLayoutEffect(() => {
    const events = {
      resize: (wanted: number) => setHeight(Math.min(Math.max(wanted, 1), MAX_HEIGHT)),
      disconnect: () => setDisconnected(true),
      restart: () => setRestarts(++generation.current),
    };
    const onMessage = ({ source, data }: MessageEvent<ToPage | null>) => {
      const child = element.current?.contentWindow;
      if (!child || source !== child) return;
      if (data?.type === "call") void bridge.current?.answer(data);
      if (data?.type !== "ready") return;
      // A frame also starts again when its cell is moved.
      bridge.current?.close();
      bridge.current = new Bridge(child, host, cellId, events);
      show.current();
    };
    setDisconnected(false);
    addEventListener("message", onMessage);
    return () => {
      removeEventListener("message", onMessage);
      bridge.current?.close();
      bridge.current = null;
    };
  }, [generation.current]);
  useLayoutEffect(() => show.current(), [bundles, scheme]);

  const revive = isDisconnected && host.kernel?.revive;
  return (
    <div>
      <iframe
        key={generation.current}
        ref={element}
        class={classes("sandbox", !hasWidgets && "paper", height <= 1 && "blank")}
        title={hasWidgets ? "Widget" : types.every(isChart) ? "Chart" : "HTML output"}
        {...host.frame}
        sandbox="allow-scripts allow-downloads allow-forms"
        allow="fullscreen; clipboard-write"
        style={{ height: `${height}px` }}
      />
      {revive && (
        <p class="output-note">
          <span>This widget needs a live kernel.</span>
          <button class="link" onClick={() => revive.run(cellId)}>
            {revive.label}
          </button>
        </p>
      )}
    </div>
  );
}

function isChart(type: string): boolean {
  return mime.PLOTLY.test(type) || mime.VEGA.test(type);
}

function firstHeight(types: string[]): number {
  if (types.some((type) => mime.PLOTLY.test(type))) return 450;
  return types.every((type) => type === mime.WIDGET_VIEW || type === mime.JAVASCRIPT) ? 32 : 120;
}

/** Scripts cannot be undone, and a widget that was drawn from stored state hears of no change. */
function needsNewFrame(old: mime.MimeBundle[], now: mime.MimeBundle[], isDisconnected: boolean) {
  return old.some((bundle, index) => {
    const next = now[index];
    if (next === bundle) return false;
    const isSame = next && dequal(versionOf(bundle), versionOf(next));
    if (isDisconnected) return !isSame || !dequal(storedVersionOf(bundle), storedVersionOf(next));
    const type = mime.activeType(bundle);
    const markup = bundle.data[mime.HTML] ?? "<script>"; // Large markup may have one.
    const ranScripts =
      type === mime.HTML ? mime.needsSandbox(String(markup)) : type === mime.JAVASCRIPT;
    return !isSame && ranScripts;
  });
}
