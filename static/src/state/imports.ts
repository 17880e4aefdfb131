const IMPORT = /(?:^|;)[ \t]*(?:from +\S+ +)?import\b *(\([^)]*|[^;\n]*)/gm;

/** The names that a Python source's imports bind, which leaves out the modules that they name. */
export function importedNames(source: string): string[] {
  const code = source.replace(/#.*/g, "").replaceAll("\\\n", " ");
  return [...code.matchAll(IMPORT)]
    .flatMap(([, list]) => list!.replace("(", "").split(","))
    .map((item) => item.trim().split(/\s+/).at(-1)!.split(".")[0]!)
    .filter(Boolean);
}
