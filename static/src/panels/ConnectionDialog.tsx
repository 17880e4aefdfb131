import { useState } from "preact/hooks";
import type { ConnectionSpec as Connection } from "../protocol.generated";
import { FormDialog } from "../ui/dialogs";
import { Field } from "../ui/Form";
import { CredentialField, omitBlank, IDENTIFIER, parseOptions, formatOptions } from "./fields";

const DRIVER_KEYS: Record<string, string[]> = {
  sqlite: ["path"],
  duckdb: ["path"],
  postgresql: ["host", "port", "database", "role", "search_path"],
  mysql: ["host", "port", "database"],
  snowflake: ["account", "warehouse", "database", "schema", "role", "write_role"],
  bigquery: ["project_id", "dataset_id", "credentials_path", "write_credentials_path"],
  sqlalchemy: ["uri"],
};
const DRIVERS_WITH_LOGIN = ["postgresql", "mysql", "snowflake", "sqlalchemy"];
const REFERENCE = "\\$\\{\\w+\\}";

interface Props {
  old?: Connection;
  save: (connection: Connection) => unknown;
}

export function ConnectionDialog({ old, save }: Props) {
  const [driver, setDriver] = useState(old?.driver ?? "sqlite");
  // Keys that the form does not show stay as they are, unless the driver changes.
  const kept: Partial<Connection> = old?.driver === driver ? old : {};

  function submit({ user, password, options, port, ...fields }: Record<string, string>) {
    const auth = omitBlank({ ...kept.auth, ...(user !== undefined && { user, password }) });
    const number = port !== undefined && { port: Number(port) || port };
    return save(
      omitBlank({
        ...kept,
        ...fields,
        ...number,
        auth,
        options: parseOptions(options),
      }) as Connection,
    );
  }

  return (
    <FormDialog title="Connection" action="Save" submit={submit}>
      <Field label="Name" name="name" defaultValue={old?.name} pattern={IDENTIFIER} required />
      <Field
        label="Driver"
        name="driver"
        options={[...new Set([...Object.keys(DRIVER_KEYS), driver])]}
        defaultValue={driver}
        onChange={setDriver}
      />
      <div class="form-pairs" key={driver}>
        {DRIVER_KEYS[driver]?.map((key) => (
          <Field label={key} name={key} defaultValue={String(kept[key] ?? "")} />
        ))}
      </div>
      {DRIVERS_WITH_LOGIN.includes(driver) && (
        <>
          <div class="form-pairs">
            {["user", "password"].map((key) => (
              <Field
                label={key}
                name={key}
                defaultValue={kept.auth?.[key]}
                pattern={REFERENCE}
                placeholder={`\${DB_${key.toUpperCase()}}`}
              />
            ))}
          </div>
          <small>
            These name environment variables, so that no secret is saved in the notebook.
          </small>
        </>
      )}
      {DRIVER_KEYS[driver]?.[0] !== "path" && <CredentialField name={kept.credential} />}
      <Field
        label="Options"
        name="options"
        rows={2}
        defaultValue={formatOptions(old?.options)}
        placeholder="JSON"
      />
    </FormDialog>
  );
}
