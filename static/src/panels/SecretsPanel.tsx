import { Plus, RefreshCw } from "lucide-preact";
import { useState } from "preact/hooks";
import { useNotebook, type Notebook } from "../state/notebook";
import { Button } from "../ui/Button";
import { FormDialog, showDialog } from "../ui/dialogs";
import { Field, Switch } from "../ui/Form";
import { ago } from "../ui/format";
import { Notice } from "../ui/Notice";
import { toastOnError } from "../ui/toasts";
import { omitBlank, IDENTIFIER } from "./fields";
import { Section } from "./Section";
import { SettingRow } from "./SettingRow";

const MASK = "__strata_masked__";
const PROVIDERS = ["infisical", "doppler", "aws"];

type Variable = { name: string; value: string };

function variablesOf({ settings }: Notebook): Variable[] {
  return Object.entries(settings.env).map(([name, value]) => ({ name, value }));
}

function VariableDialog({ notebook, old }: { notebook: Notebook; old?: Variable }) {
  const masked = old?.value === MASK;
  const { secret_env, env_session_only } = notebook.settings;
  const [secret, setSecret] = useState(
    !!old && [...secret_env, ...env_session_only].includes(old.name),
  );
  function submit({ name = "", value = "" }: Record<string, string>) {
    if (masked && !value && name !== old.name)
      throw new Error("Enter the value again to rename it.");
    const variable = { name, value: masked && !value ? MASK : value, secret };
    return notebook.saveEntry("env", variable, old?.name);
  }
  return (
    <FormDialog title="Environment variable" action="Save" submit={submit}>
      <Field label="Name" name="name" defaultValue={old?.name} pattern={IDENTIFIER} required />
      <Field
        label="Value"
        name="value"
        secret={masked || secret}
        // A field of one line would drop the line breaks.
        rows={old?.value.includes("\n") ? 5 : undefined}
        defaultValue={masked ? "" : old?.value}
        placeholder={masked ? "Unchanged" : undefined}
      />
      <Switch label="Secret" checked={secret} onChange={setSecret} />
      <small>
        A secret is never saved to disk. A name such as API_KEY or DB_PASS always makes one, as does
        a URL with a password.
      </small>
    </FormDialog>
  );
}

function editVariable(notebook: Notebook, old?: Variable): void {
  showDialog(<VariableDialog notebook={notebook} old={old} />);
}

function editManager(notebook: Notebook): void {
  const config = notebook.settings.secret_manager_config as Record<string, string>;
  const submit = (values: Record<string, string>) =>
    notebook.configure("/secret-manager/config", omitBlank(values));
  const providers = [...new Set([...PROVIDERS, config.provider ?? PROVIDERS[0]!])];
  showDialog(
    <FormDialog title="Secret manager" action="Save and fetch" submit={submit}>
      <Field
        label="Provider"
        name="provider"
        options={providers}
        defaultValue={config.provider}
        hint="Its token comes from the server's environment, never from the notebook."
      />
      <Field label="Project" name="project_id" defaultValue={config.project_id} />
      <Field label="Environment" name="environment" defaultValue={config.environment} />
      <Field label="Path" name="path" defaultValue={config.path} />
      <Field
        label="Base URL"
        name="base_url"
        defaultValue={config.base_url}
        pattern="https?://.+"
        placeholder="https://"
      />
    </FormDialog>,
  );
}

export function SecretsPanel() {
  const notebook = useNotebook();
  const { env_sources, env_session_only, env_fetch_error, env_fetched_at } = notebook.settings;
  const { provider, environment } = notebook.settings.secret_manager_config as Record<
    string,
    string
  >;
  const variables = variablesOf(notebook);
  const refresh = () => notebook.rest.post("/secret-manager/refresh");

  function describe({ name, value }: Variable): string {
    const source = env_sources[name] ?? "manual";
    if (source !== "manual") return `from ${source}`;
    return value === MASK ? "••••••••" : value || "empty";
  }

  const add = (
    <Button icon={Plus} tone="quiet" onClick={() => editVariable(notebook)}>
      Add variable
    </Button>
  );
  return (
    <>
      <Section title="Variables" action={add}>
        {!variables.length && <p class="muted">Cells read these from os.environ.</p>}
        <ul>
          {variables.map((variable) => (
            <SettingRow
              key={variable.name}
              name={variable.name}
              detail={describe(variable)}
              onEdit={() => editVariable(notebook, variable)}
              onRemove={() => notebook.removeEntry("env", variable.name)}
            />
          ))}
        </ul>
        {env_session_only.length > 0 && (
          <Notice tone="info">
            {env_session_only.join(", ")}: kept until this session ends, and not saved to disk.
          </Notice>
        )}
      </Section>
      <Section title="Secret manager">
        {provider && (
          <ul>
            <SettingRow
              name={provider}
              detail={[environment, env_fetched_at && `fetched ${ago(env_fetched_at)}`]
                .filter(Boolean)
                .join(", ")}
              onEdit={() => editManager(notebook)}
              onRemove={() => notebook.configure("/secret-manager/config", {})}
            />
          </ul>
        )}
        {env_fetch_error && <Notice tone="error">{env_fetch_error}</Notice>}
        <div class="actions start">
          {provider ? (
            <Button icon={RefreshCw} onClick={() => toastOnError(refresh())}>
              Fetch again
            </Button>
          ) : (
            <Button onClick={() => editManager(notebook)}>Connect a manager</Button>
          )}
        </div>
      </Section>
    </>
  );
}
