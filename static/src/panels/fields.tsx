import { Field } from "../ui/Form";

export const IDENTIFIER = "[a-zA-Z_][a-zA-Z0-9_]*";

/** An options table as the JSON text that a form shows. */
export function formatOptions(table: object | undefined): string {
  return table && Object.keys(table).length ? JSON.stringify(table, null, 2) : "";
}

export function parseOptions(text = ""): Record<string, unknown> {
  try {
    return JSON.parse(text.trim() || "{}");
  } catch (cause) {
    throw new Error(`The options are not JSON: ${(cause as Error).message}`, { cause });
  }
}

/** Form fields that were left blank mean "unset". */
export function omitBlank(values: Record<string, unknown>): Record<string, unknown> {
  return Object.fromEntries(Object.entries(values).filter(([, value]) => value !== ""));
}

export function CredentialField({ name }: { name?: string | null }) {
  return (
    <Field
      label="Credential"
      name="credential"
      defaultValue={name ?? ""}
      hint="The name of a login in the server's credentials file."
    />
  );
}
