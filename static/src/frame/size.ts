/** Tells the page how tall the frame should be. */
import { ask } from "./page";

const MAX_HEIGHT = 30_000;
const MAX_ECHOES = 3;

const root = document.documentElement;
let [asked, content, viewport, echoes] = [0, 0, 0, 0];
let isFollowing = false;

export function followContentHeight(): void {
  if (isFollowing) return;
  isFollowing = true;
  addEventListener("resize", measure);
  new ResizeObserver(measure).observe(root);
}

/** Content that is too tall scrolls. So does content that grows whenever its frame does. */
export function measure(): void {
  const height = Math.ceil(root.getBoundingClientRect().height);
  if (height > content) echoes = innerHeight > viewport && viewport > 0 ? echoes + 1 : 0;
  else if (height < content) echoes = 0;
  [content, viewport] = [height, innerHeight];
  const wanted = height + innerHeight - root.clientHeight; // With a horizontal scrollbar.
  const allowed = echoes > MAX_ECHOES ? asked : Math.min(wanted, MAX_HEIGHT);
  root.style.overflowY = allowed < wanted ? "auto" : "hidden";
  if (allowed !== asked || !asked) void ask("resize", (asked = allowed));
}
