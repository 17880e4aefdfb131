/** Arrow-key travel, wrapping round, among the buttons of the element that handles `event`. */
export function moveFocus(event: KeyboardEvent, back: string, forward: string): void {
  if (event.key !== back && event.key !== forward) return;
  event.preventDefault();
  const buttons = [...(event.currentTarget as HTMLElement).querySelectorAll("button")];
  const index = buttons.findIndex((button) => button === document.activeElement);
  buttons.at((index + (event.key === back ? -1 : 1)) % buttons.length)?.focus();
}
