import { markdownKeymap, markdownLanguage } from "@codemirror/lang-markdown";
import { python } from "@codemirror/lang-python";
import { PostgreSQL, sql } from "@codemirror/lang-sql";
import { LanguageSupport } from "@codemirror/language";
import type { Extension } from "@codemirror/state";
import { Decoration, keymap, MatchDecorator, ViewPlugin } from "@codemirror/view";
import { tagHighlighter, tags } from "@lezer/highlight";

/** The colours are in tokens.css, so that they follow the theme. */
export const highlighter = tagHighlighter([
  { tag: [tags.keyword, tags.self], class: "tok-keyword" },
  { tag: [tags.string, tags.monospace], class: "tok-string" },
  { tag: [tags.number, tags.bool, tags.null, tags.escape], class: "tok-literal" },
  { tag: [tags.comment, tags.processingInstruction], class: "tok-comment" },
  { tag: [tags.function(tags.variableName), tags.function(tags.propertyName)], class: "tok-call" },
  { tag: [tags.className, tags.typeName, tags.meta, tags.link], class: "tok-call" },
  { tag: [tags.heading, tags.strong], class: "tok-strong" },
  { tag: tags.emphasis, class: "tok-emphasis" },
]);

function mark(regexp: RegExp, className: string): Extension {
  const matcher = new MatchDecorator({ regexp, decoration: Decoration.mark({ class: className }) });
  return ViewPlugin.define(
    (view) => ({
      marks: matcher.createDeco(view),
      update(update) {
        this.marks = matcher.updateDeco(update, this.marks);
      },
    }),
    { decorations: (plugin) => plugin.marks },
  );
}

const annotations = mark(/^(#|--) ?@\w+.*/g, "tok-annotation");
const slots = mark(/\{\{.*?\}\}/g, "tok-slot");
const pythonSupport = python();

/** How the editor presents one cell language. */
interface Kind {
  name: string;
  placeholder: string;
  grammar?: LanguageSupport;
  marks: Extension;
}

export const KINDS: Record<string, Kind> = {
  python: { name: "Python", placeholder: "", grammar: pythonSupport, marks: annotations },
  markdown: {
    name: "Markdown",
    placeholder: "Write Markdown, with $maths$",
    // `markdown()` would bring the HTML, CSS and JavaScript grammars with it.
    grammar: new LanguageSupport(markdownLanguage, keymap.of(markdownKeymap)),
    marks: [],
  },
  sql: {
    name: "SQL",
    placeholder: "Query data frames by name, or start with -- @sql connection=NAME",
    grammar: sql({ dialect: PostgreSQL }),
    marks: annotations,
  },
  prompt: {
    name: "Prompt",
    placeholder: "Ask a model, with {{ variables }} from the cells above",
    marks: [annotations, slots],
  },
  widget: {
    name: "Widget",
    placeholder: "rate = slider(0, 1, step=0.05, default=0.5)",
    grammar: pythonSupport,
    marks: annotations,
  },
  r: { name: "R", placeholder: "", marks: annotations },
};

export function kindOf(language: string): Kind {
  return KINDS[language] ?? { name: language, placeholder: "", marks: [] };
}
