import { RefreshCw } from "lucide-preact";
import { useNotebook } from "../state/notebook";
import { Button } from "../ui/Button";
import { ago, plural } from "../ui/format";
import { Notice } from "../ui/Notice";
import { toastOnError } from "../ui/toasts";
import { Section } from "./Section";

/** The state of the notebook's renv.lock, if its R cells have one. */
export function RPackages() {
  const notebook = useNotebook();
  const { r, r_environment: renv } = notebook.settings;
  if (!renv.has_lockfile) return null;
  const restore = () => notebook.rest.post("/environment/jobs", { action: "sync" });
  const busy = notebook.environmentBusy.value;
  const differs = renv.r_version && renv.r_version !== renv.system_r_version;

  return (
    <Section title="R packages">
      <p class="muted">
        <code>{typeof r.lockfile === "string" ? r.lockfile : "renv.lock"}</code>{" "}
        {renv.sync_state === "ready"
          ? `was restored ${ago(renv.last_synced_at)} with R ${renv.system_r_version}.`
          : `${busy ? "is being" : "has not been"} restored.`}
        {renv.sync_state === "ready" && differs && ` It was written with R ${renv.r_version}.`}
      </p>
      {renv.sync_error && <Notice tone="error">{renv.sync_error}</Notice>}
      <details>
        <summary>{plural(renv.packages.length, "package")}</summary>
        <ul>
          {renv.packages.map(({ name, version }) => (
            <li key={name} class="entry entry-line">
              <code class="entry-name">{name}</code>
              <span class="entry-detail">{version}</span>
            </li>
          ))}
        </ul>
      </details>
      {renv.sync_state !== "ready" && (
        <div class="actions start">
          <Button icon={RefreshCw} disabled={busy} onClick={() => toastOnError(restore())}>
            Restore
          </Button>
        </div>
      )}
    </Section>
  );
}
