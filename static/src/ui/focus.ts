import { useLayoutEffect } from "preact/hooks";

/** Arrow-key travel, wrapping round, among the buttons of the element that handles `event`. */
export function moveFocus(event: KeyboardEvent, back: string, forward: string): void {
  if (event.key !== back && event.key !== forward) return;
  event.preventDefault();
  const buttons = [...(event.currentTarget as HTMLElement).querySelectorAll("button")];
  const index = buttons.findIndex((button) => button === document.activeElement);
  buttons.at((index + (event.key === back ? -1 : 1)) % buttons.length)?.focus();
}

/** Keep the focus and the cursor through a render. A browser drops them when their element moves. */
export function useKeptFocus(): void {
  const focused = document.activeElement;
  const selection = getSelection()!;
  const { anchorNode, anchorOffset, focusNode, focusOffset } = selection;
  useLayoutEffect(() => {
    if (!(focused instanceof HTMLElement) || !focused.isConnected) return;
    if (document.activeElement === document.body) focused.focus({ preventScroll: true });
    if (document.activeElement !== focused || !focused.isContentEditable) return;
    const wasInside =
      anchorNode && focusNode && [anchorNode, focusNode].every((node) => focused.contains(node));
    if (wasInside && selection.anchorNode !== anchorNode) {
      selection.setBaseAndExtent(anchorNode, anchorOffset, focusNode, focusOffset);
    }
  });
}
