import { useState } from "preact/hooks";
import { useNotebook } from "../state/notebook";
import { Switch } from "../ui/Form";

const FORMATS = [
  { fmt: "html", title: "HTML page", about: "One file with the outputs, to read anywhere" },
  { fmt: "markdown", title: "Markdown", about: "Code, prose and outputs as text" },
  { fmt: "ipynb", title: "Jupyter notebook", about: "An .ipynb file with the outputs" },
  { fmt: "script", title: "Script", about: "A .py file with a # %% line for each cell" },
  { fmt: "zip", title: "Project", about: "The cells, the manifest and the locked packages" },
  { fmt: "snapshot", title: "Snapshot", about: "The project with its stored results" },
];

export function ExportPanel() {
  const { rest } = useNotebook();
  const [app_view, setAppView] = useState(false);
  const [include_inactive_variants, setVariants] = useState(false);
  return (
    <>
      {FORMATS.map(({ fmt, title, about }) => (
        <a
          class="card"
          download
          href={rest.url("/export", { fmt, app_view, include_inactive_variants, include: "all" })}
        >
          {title}
          <small>{about}</small>
        </a>
      ))}
      <Switch label="Leave the code out of documents" checked={app_view} onChange={setAppView} />
      <Switch
        label="Include inactive variants"
        checked={include_inactive_variants}
        onChange={setVariants}
      />
    </>
  );
}
