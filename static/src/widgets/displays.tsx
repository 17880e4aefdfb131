import { Check, X } from "lucide-preact";
import { useMemo } from "preact/hooks";
import { Html } from "../outputs/Html";
import { Markdown } from "../outputs/Markdown";
import { toBase64 } from "./models";
import type { ViewProps, Views } from "./view";

function Progress({ traits: { value, min, max, bar_style }, styleTraits }: ViewProps) {
  return (
    <progress
      class={bar_style}
      style={{ "--bar": styleTraits.bar_color }}
      value={value - min}
      max={max - min || 1}
    />
  );
}

function Label({ traits: { value } }: ViewProps) {
  return /\$.+\$|\\\(/.test(value) ? <Markdown text={value} /> : <span>{value}</span>;
}

function media(kind: "image" | "audio" | "video") {
  return function Media({ traits }: ViewProps) {
    const { value, format, width, height, loop, controls } = traits;
    const src = useMemo(
      () =>
        format === "url"
          ? new TextDecoder().decode(value)
          : `data:${kind}/${format};base64,${toBase64(value)}`,
      [value, format],
    );
    const size = { width: width || undefined, height: height || undefined };
    if (kind === "image") return <img src={src} alt="" {...size} />;
    const Tag = kind;
    return <Tag src={src} loop={loop} controls={controls} {...size} />;
  };
}

export const DISPLAYS: Views = {
  IntProgress: Progress,
  FloatProgress: Progress,
  Label,
  HTML: ({ traits }) => <Html markup={traits.value} />,
  HTMLMath: ({ traits }) => <Markdown text={traits.value} />,
  Valid: ({ traits }) => (
    <>
      {traits.value ? <Check size={16} aria-label="Valid" /> : <X size={16} />}
      {!traits.value && traits.readout}
    </>
  ),
  Image: media("image"),
  Audio: media("audio"),
  Video: media("video"),
};
