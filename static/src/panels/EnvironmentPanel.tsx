import { Download, FileUp, RefreshCw, Trash2 } from "lucide-preact";
import { useConfig } from "../api/config";
import { Log } from "../outputs/Console";
import type { Dependency, EnvInfo, Job, JobRequest } from "../protocol.generated";
import { useNotebook } from "../state/notebook";
import { Button, IconButton } from "../ui/Button";
import { FormDialog, showDialog } from "../ui/dialogs";
import { download } from "../ui/download";
import { Field, EnterInput } from "../ui/Form";
import { ago, duration, plural } from "../ui/format";
import { useAsync } from "../ui/hooks";
import { Notice } from "../ui/Notice";
import { toastOnError } from "../ui/toasts";
import { ImportPackages } from "./ImportPackages";
import { RPackages } from "./RPackages";
import { Section } from "./Section";

export function EnvironmentPanel() {
  const notebook = useNotebook();
  const { rest } = notebook;
  const { environment, environment_job: job, environment_job_history: history } = notebook.settings;
  const busy = notebook.environmentBusy.value;
  const info = useAsync(
    () => rest.get<EnvInfo>("/environment"),
    [job?.id, job?.status, environment.python_reason, environment.resolved_package_count],
  ).value;
  const versions = useConfig()?.available_python_versions ?? [];
  const can = (action: Job["action"]) => environment.actions.includes(action);
  const start = (request: JobRequest) => rest.post("/environment/jobs", request);

  const changePython = () =>
    showDialog(
      <FormDialog
        title="Change Python"
        action="Change"
        submit={(body) => rest.put("/python-version", body)}
      >
        <Field
          label="Version"
          name="python_version"
          options={versions}
          defaultValue={environment.requested_python_version}
          hint="The packages are installed again, and every cell becomes stale."
        />
      </FormDialog>,
    );
  const resolved = info?.resolved_dependencies ?? [];
  const row = ({ name, version, specifier }: Dependency, removable: boolean) => (
    <li key={name} class="entry entry-line">
      <code class="entry-name">{name}</code>
      <span class="entry-detail">
        {version ?? resolved.find((one) => one.name === name)?.version ?? specifier}
      </span>
      {removable && (
        <IconButton
          icon={Trash2}
          size={13}
          label={`Remove ${name}`}
          disabled={busy}
          onClick={() => toastOnError(start({ action: "remove", package: name }))}
        />
      )}
    </li>
  );

  return (
    <>
      <p class="muted">
        Python {environment.python_version || environment.requested_python_version}
        {environment.last_synced_at && `, synced ${ago(environment.last_synced_at)}`}.{" "}
        {versions.length > 1 && can("change_python") && (
          <button class="link" disabled={busy} onClick={changePython}>
            Change
          </button>
        )}
      </p>
      <p class="muted" title={environment.venv_python ?? undefined}>
        {environment.python_reason}
      </p>
      {environment.sync_error && <Notice tone="error">{environment.sync_error}</Notice>}
      <EnterInput
        label="Add a package"
        placeholder="Add a package, such as pandas>=2"
        disabled={busy || !can("add")}
        onEnter={(requirement) => toastOnError(start({ action: "add", package: requirement }))}
      />
      {busy && (
        <div class="actions start">
          <Button onClick={() => toastOnError(rest.post("/environment/jobs/cancel"))}>
            Cancel {job?.action.replace("_", " ")} {job?.package}
          </Button>
        </div>
      )}
      <ul>{info?.dependencies.map((dependency) => row(dependency, can("remove")))}</ul>
      {resolved.length > 0 && (
        <details>
          <summary>{plural(resolved.length, "package")} in all</summary>
          <ul>{resolved.map((dependency) => row(dependency, false))}</ul>
        </details>
      )}
      <div class="actions start">
        {can("sync") && (
          <Button
            icon={RefreshCw}
            disabled={busy}
            onClick={() => toastOnError(start({ action: "sync" }))}
          >
            Sync
          </Button>
        )}
        {can("import") && (
          <Button
            icon={FileUp}
            disabled={busy}
            onClick={() => showDialog(<ImportPackages rest={rest} />)}
          >
            Import
          </Button>
        )}
        <Button icon={Download} onClick={() => download(rest.url("/environment/requirements.txt"))}>
          Export
        </Button>
      </div>
      <RPackages />
      {job && (
        <Section title="Jobs">
          {[job, ...history.filter(({ id }) => id !== job.id)].map((one) => (
            <JobLog key={one.id} job={one} open={one === job && job.status !== "completed"} />
          ))}
        </Section>
      )}
    </>
  );
}

const DOT_STATUS = { running: "running", completed: "ready", failed: "error" };

function JobLog({ job, open }: { job: Job; open: boolean }) {
  return (
    <details class="job" open={open} data-status={DOT_STATUS[job.status]}>
      <summary>
        <i class="dot" role="img" aria-label={job.status} /> {job.action.replace("_", " ")}{" "}
        {job.package}{" "}
        <span class="muted">{job.duration_ms !== null && duration(job.duration_ms)}</span>
      </summary>
      <Log text={`$ ${job.command}\n${job.stdout}${job.stderr}`} />
      {job.error && <Notice tone="error">{job.error}</Notice>}
    </details>
  );
}
