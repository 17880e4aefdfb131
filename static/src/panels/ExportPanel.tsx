import { useState } from "preact/hooks";
import { useNotebook } from "../state/notebook";
import { Switch } from "../ui/Form";
import { Section } from "./Section";

export function ExportPanel() {
  const { rest } = useNotebook();
  const [app_view, setAppView] = useState(false);
  const [include_inactive_variants, setVariants] = useState(false);
  const url = (fmt: string, options = {}) =>
    rest.url("/export", { fmt, include_inactive_variants, ...options });
  return (
    <>
      <Section title="Documents">
        <Card title="HTML page" href={url("html", { app_view })}>
          One file with live charts, to read offline
        </Card>
        <Card title="HTML without scripts" href={url("html", { app_view, scripts: false })}>
          Text, tables and pictures, for mail and strict viewers
        </Card>
        <Card title="PDF" href={`${url("html", { app_view, inline: true })}#print`} opensTab>
          Opens the page to print. Choose Save as PDF
        </Card>
        <Card title="Markdown" href={url("markdown", { app_view })}>
          Code, prose and outputs as text
        </Card>
        <Card title="Jupyter notebook" href={url("ipynb", { app_view })}>
          An .ipynb file with the outputs
        </Card>
        <Switch label="Leave the code out of documents" checked={app_view} onChange={setAppView} />
      </Section>
      <Section title="Code">
        <Card title="Script" href={url("script")}>
          A .py file with a # %% line for each cell
        </Card>
        <Card title="Project" href={url("zip")}>
          The cells, the manifest and the locked packages
        </Card>
        <Card title="Snapshot" href={url("snapshot", { include: "all" })}>
          The project with its stored results
        </Card>
      </Section>
      <Switch
        label="Include inactive variants"
        checked={include_inactive_variants}
        onChange={setVariants}
      />
    </>
  );
}

function Card(props: { title: string; href: string; opensTab?: boolean; children: string }) {
  const how = props.opensTab ? { target: "_blank", rel: "noopener" } : { download: "" };
  return (
    <a class="card" href={props.href} {...how}>
      {props.title}
      <small>{props.children}</small>
    </a>
  );
}
