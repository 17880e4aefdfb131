import js from "@eslint/js";
import typescript from "typescript-eslint";

export default typescript.config(
  { ignores: ["src/protocol.generated.ts"] },
  js.configs.recommended,
  typescript.configs.recommended,
  { files: ["public/**"], rules: { "no-undef": "off" } },
  {
    rules: {
      eqeqeq: ["error", "smart"],
      "no-restricted-syntax": [
        "error",
        {
          selector: "JSXAttribute[name.name='dangerouslySetInnerHTML']",
          message: "Markup from a notebook goes through outputs/sanitize.ts or the sandbox.",
        },
      ],
    },
  },
);
