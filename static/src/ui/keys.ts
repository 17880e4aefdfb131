/** Whether an input method has the key. Safari says so only by this code, on the last one. */
export const isComposed = (event: KeyboardEvent) => event.isComposing || event.keyCode === 229;

/** Whether Enter was pressed, and not to accept what an input method proposes. */
export const isEnter = (event: KeyboardEvent) => event.key === "Enter" && !isComposed(event);
