import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";

const MAX_HEIGHT = 4000;

interface Props {
  renderer: "html" | "plotly" | "vega";
  content: unknown;
}

/**
 * Output that needs scripts. Without `allow-same-origin` the frame has no origin: it cannot reach
 * this page or its storage, and the server refuses it. All it can tell us is its height.
 */
export function Sandbox({ renderer, content }: Props) {
  const frame = useRef<HTMLIFrameElement>(null);
  const [height, setHeight] = useState(renderer === "plotly" ? 450 : 120);
  // Scripts cannot be undone, so new content gets a new frame.
  const key = useMemo(() => ({}), [renderer, content]);

  useLayoutEffect(() => {
    const onMessage = ({ source, data }: MessageEvent) => {
      const child = frame.current?.contentWindow;
      if (!child || source !== child) return;
      if (data?.ready) child.postMessage({ renderer, content }, "*");
      if (Number.isFinite(data?.height)) setHeight(Math.min(data.height, MAX_HEIGHT));
    };
    addEventListener("message", onMessage);
    return () => removeEventListener("message", onMessage);
  }, [key]);

  return (
    <iframe
      key={key}
      ref={frame}
      class="sandbox"
      title={renderer === "html" ? "HTML output" : "Chart"}
      src="assets/frame.html"
      sandbox="allow-scripts allow-downloads"
      style={{ height: `${height}px` }}
    />
  );
}
