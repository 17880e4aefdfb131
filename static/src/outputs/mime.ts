/** Which item of a MIME bundle is drawn where. Sandboxed frames use this too. */
import type { Display } from "../protocol.generated";

export type MimeBundle = Pick<Display, "data" | "metadata"> & Partial<Pick<Display, "data_urls">>;

export const WIDGET_VIEW = "application/vnd.jupyter.widget-view+json";
export const WIDGET_STATE = "application/vnd.jupyter.widget-state+json";
export const HTML = "text/html";
export const JAVASCRIPT = "application/javascript";
export const PLOTLY = /^application\/vnd\.plotly\.v1\+json$/;
export const VEGA = /^application\/vnd\.vega(lite)?\.v\d+[+.]json$/;
export const IMAGE = /^image\/(svg\+xml|png|jpeg|gif|webp)$/;
const PROSE = /^text\/(markdown|latex)$/;

export function offeredTypes(bundle: MimeBundle): string[] {
  return Object.keys({ ...bundle.data, ...bundle.data_urls });
}

/** The type of the bundle's richest item, if that is one that may run code. */
export function activeType(bundle: MimeBundle): string | undefined {
  const offered = offeredTypes(bundle);
  const named = (name: string) => offered.find((mime) => mime === name);
  const like = (pattern: RegExp) => offered.find((mime) => pattern.test(mime));
  const richest = named(WIDGET_VIEW) ?? like(PLOTLY) ?? like(VEGA) ?? named(HTML);
  return richest ?? (like(PROSE) || like(IMAGE) ? undefined : named(JAVASCRIPT));
}

/** Whether the markup relies on scripts or embedded pages, which sanitising would remove. */
export function needsSandbox(markup: string): boolean {
  return /<(script|iframe|object|embed)\b/i.test(markup);
}

/** Whether the markup is one embedded page, as `IFrame` makes, and nothing else. */
export function isLoneFrame(markup: string): boolean {
  const lone = /^\s*(<div\b[^>]*>\s*)?<iframe\s([^>]*)>\s*<\/iframe>\s*(<\/div>\s*)?$/i;
  const attributes = lone.exec(markup)?.[2] ?? "";
  const hasAddress = /\bsrc=["'](?!data:|blob:|about:|javascript:)[^"']/i.test(attributes);
  return hasAddress && !/\b(srcdoc|on\w+)=/i.test(attributes);
}

/** Whether the server found a widget to be only text and progress bars. */
export function isPlainWidget({ data, metadata }: MimeBundle): boolean {
  return WIDGET_VIEW in data && Boolean((metadata[WIDGET_VIEW] as { plain?: true })?.plain);
}

export function modelIdOf({ data }: MimeBundle): string {
  return String((data[WIDGET_VIEW] as { model_id?: string } | undefined)?.model_id);
}

export function pictureUrl(mime: string, content: string): string {
  const encoded = mime.includes("svg") ? `,${encodeURIComponent(content)}` : `;base64,${content}`;
  return `data:${mime}${encoded}`;
}
