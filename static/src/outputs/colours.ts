/** Keeping output readable in the dark theme when its author chose colours for a white page. */

const SETS_COLOUR = /(?:^|[\s;{])(?:color|background(?:-color|-image)?|fill|stroke)\s*:/i;
const COLOURED = "[color], [bgcolor], svg";

export function hasOwnColours(root: ParentNode): boolean {
  const sheets = [...root.querySelectorAll("style")].map((sheet) => sheet.textContent);
  const inline = [...root.querySelectorAll("[style]")].map((each) => each.getAttribute("style")!);
  return (
    !!root.querySelector(COLOURED) || [...sheets, ...inline].some((css) => SETS_COLOUR.test(css))
  );
}

/**
 * For prose, where a white box around one red word would be out of place. Text on a background of
 * its own gets a colour that suits that background, and other coloured text is lightened.
 */
export function suitColoursToTheme(root: HTMLElement): void {
  for (const element of root.querySelectorAll<HTMLElement>("[style], [color], [bgcolor]")) {
    const { style } = element;
    const computed = getComputedStyle(element);
    const ownColour = style.color || (element.hasAttribute("color") && computed.color);
    const [red = 0, green = 0, blue = 0, alpha = 1] =
      computed.backgroundColor.match(/[\d.]+/g)?.map(Number) ?? [];
    const hasOwnBackground = style.backgroundColor || element.hasAttribute("bgcolor");
    if (hasOwnBackground && alpha > 0.5) {
      const isLight = 0.3 * red + 0.59 * green + 0.11 * blue > 128;
      style.colorScheme = isLight ? "light" : "dark";
      style.color ||= ownColour || (isLight ? "#22262a" : "#e2e4e6");
      style.setProperty("--accent-text", isLight ? "#116b61" : "#62c7b8");
    } else if (ownColour) {
      style.color = `light-dark(${ownColour}, oklch(from ${ownColour} max(l, 0.75) c h))`;
    }
  }
}
