import { Ellipsis } from "lucide-preact";
import { api, openNotebook } from "../api/http";
import type { DiscoveredNotebook } from "../protocol.generated";
import { linkTo } from "../router";
import { showNameDialog, FormDialog, showDialog } from "../ui/dialogs";
import { ago } from "../ui/format";
import { Menu } from "../ui/Menu";

interface Props extends DiscoveredNotebook {
  root: string;
  canRename: boolean;
  canDelete: boolean;
  onChange: () => void;
}

export function NotebookRow(props: Props) {
  const { path, name, edited_at, is_file, root, canRename, canDelete, onChange } = props;
  const folder = path.slice(root.length + 1) || ".";
  const title = name ?? folder;

  async function rename(newName: string) {
    const { session_id } = await openNotebook(path);
    await api.put(`/${session_id}/name`, { name: newName });
    onChange();
  }
  const confirmDeletion = () =>
    showDialog(
      <FormDialog
        title={`Delete ${title}?`}
        action="Delete"
        danger
        submit={() => api.post("/delete-by-path", { path }).then(onChange)}
      >
        <p>
          This removes <code>{path}</code>{" "}
          {is_file
            ? "with its stored results and history"
            : "and everything in it, data files included"}
          . It cannot be undone.
        </p>
      </FormDialog>,
    );
  const menu = () => [
    [
      { label: "Open the app view", run: () => (location.hash = linkTo("app", path)) },
      ...(canRename
        ? [{ label: "Rename", run: () => showNameDialog("Rename notebook", title, rename) }]
        : []),
    ],
    canDelete ? [{ label: "Delete", danger: true, run: confirmDeletion }] : [],
  ];

  return (
    <li>
      <a href={linkTo("notebook", path)}>
        <strong class="clipped">{title}</strong>
        <code class="clipped">{folder}</code>
        {edited_at && <time dateTime={edited_at}>{ago(edited_at)}</time>}
      </a>
      <Menu icon={Ellipsis} label={`Actions for ${title}`} groups={menu} />
    </li>
  );
}
