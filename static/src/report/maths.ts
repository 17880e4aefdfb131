/** Takes the place of `outputs/maths.ts` in a report, which holds KaTeX only if it has formulas. */
type Typesetter = typeof import("../outputs/maths");

let typesetter: Typesetter | undefined;

export function setTypesetter(loaded: Typesetter): void {
  typesetter = loaded;
}

export const typeset: Typesetter["typeset"] = (element) => typesetter?.typeset(element);
