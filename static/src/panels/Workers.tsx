import { Plus, RefreshCw } from "lucide-preact";
import { useState } from "preact/hooks";
import type { Catalog, WorkerSpec } from "../protocol.generated";
import { useNotebook } from "../state/notebook";
import { Button, IconButton } from "../ui/Button";
import { FormDialog, showDialog } from "../ui/dialogs";
import { Field } from "../ui/Form";
import { useAsync } from "../ui/hooks";
import { Notice } from "../ui/Notice";
import { toastOnError } from "../ui/toasts";
import { Section } from "./Section";
import { SettingRow } from "./SettingRow";

const DOT_STATUS = { healthy: "ready", unavailable: "error", unknown: "idle" };

export function Workers() {
  const notebook = useNotebook();
  const { workers: declared, worker } = notebook.settings;
  const [probes, setProbes] = useState(0);
  const { value: catalog, error } = useAsync(
    () => notebook.rest.get<Catalog>("/workers", { refresh: probes > 0 }),
    [JSON.stringify(declared), worker, probes],
  );

  function edit(old?: WorkerSpec) {
    function submit({
      name = "",
      backend,
      runtime_id,
      url,
      transport,
      token_env,
      program,
    }: Record<string, string>) {
      const optional = { token_env: token_env || null, program: program || undefined };
      const config = { ...old?.config, url, transport, ...optional };
      const spec = { name, backend, runtime_id: runtime_id || null, config } as WorkerSpec;
      return notebook.saveEntry("workers", spec, old?.name);
    }
    const { url, transport, token_env, program } = old?.config ?? {};
    showDialog(
      <FormDialog title="Worker" action="Save" submit={submit}>
        <Field label="Name" name="name" defaultValue={old?.name} required />
        <div class="form-pairs">
          <Field
            label="Backend"
            name="backend"
            options={["executor", "gateway", "local"]}
            defaultValue={old?.backend}
          />
          <Field
            label="Transport"
            name="transport"
            options={[...new Set(["http", "signed", transport ?? "http"])]}
            defaultValue={transport ?? "http"}
          />
        </div>
        <Field
          label="URL"
          name="url"
          defaultValue={url ?? ""}
          hint="https://host:port, or ssh://user@host"
        />
        <Field
          label="Program, over SSH"
          name="program"
          defaultValue={String(program ?? "")}
          placeholder="strata-worker"
        />
        <Field
          label="Variable that holds its token"
          name="token_env"
          defaultValue={token_env ?? ""}
        />
        <Field
          label="Runtime id"
          name="runtime_id"
          defaultValue={old?.runtime_id ?? ""}
          hint="Changing it makes the cells that ran there stale."
        />
      </FormDialog>,
    );
  }

  const probe = (
    <IconButton
      icon={RefreshCw}
      size={13}
      label="Check workers"
      onClick={() => setProbes(probes + 1)}
    />
  );
  return (
    <Section title="Workers" action={probe}>
      {error && <Notice tone="error">{error}</Notice>}
      <ul>
        {catalog?.workers.map(({ name, backend, health, last_error }) => {
          const spec = catalog.definitions_editable && declared.find((one) => one.name === name);
          const detail = (
            <span data-status={DOT_STATUS[health]}>
              {backend ?? "not declared"} <i class="dot" role="img" aria-label={health} />
            </span>
          );
          return (
            <SettingRow
              key={name}
              name={name}
              detail={detail}
              onEdit={spec ? () => edit(spec) : undefined}
              onRemove={spec ? () => notebook.removeEntry("workers", name) : undefined}
            >
              {last_error && <small>{last_error}</small>}
            </SettingRow>
          );
        })}
      </ul>
      <label class="setting">
        Default worker
        <select
          onChange={({ currentTarget: { value } }) =>
            toastOnError(
              notebook.configure("/worker", { worker: value === "local" ? null : value }),
            )
          }
        >
          {catalog?.workers.map(({ name, allowed }) => (
            <option selected={name === (worker ?? "local")} disabled={!allowed}>
              {name}
            </option>
          ))}
        </select>
      </label>
      {catalog?.definitions_editable && (
        <div class="actions start">
          <Button icon={Plus} onClick={() => edit()}>
            Add worker
          </Button>
        </div>
      )}
    </Section>
  );
}
