import { Plus } from "lucide-preact";
import type { MountSpec } from "../protocol.generated";
import { useNotebook } from "../state/notebook";
import { Button } from "../ui/Button";
import { FormDialog, showDialog } from "../ui/dialogs";
import { Field } from "../ui/Form";
import { CredentialField, IDENTIFIER, parseOptions, formatOptions } from "./fields";
import { SettingRow } from "./SettingRow";

export function MountsPanel() {
  const notebook = useNotebook();

  function edit(old?: MountSpec) {
    function submit({
      name = "",
      uri = "",
      mode,
      pin,
      credential,
      options,
    }: Record<string, string>) {
      const changes = {
        mode: mode as MountSpec["mode"],
        pin: pin || null,
        credential: credential || null,
        options: parseOptions(options),
      };
      const mount = { ...old, name, uri, ...changes };
      return notebook.saveEntry("mounts", mount, old?.name);
    }
    showDialog(
      <FormDialog title="Mount" action="Save" submit={submit}>
        <Field label="Name" name="name" defaultValue={old?.name} pattern={IDENTIFIER} required />
        <Field
          label="URI"
          name="uri"
          defaultValue={old?.uri}
          placeholder="s3://bucket/prefix"
          required
        />
        <Field label="Mode" name="mode" options={["ro", "rw"]} defaultValue={old?.mode} />
        <Field
          label="Pin"
          name="pin"
          defaultValue={old?.pin ?? ""}
          hint="A pinned mount is not checked for changes."
        />
        <CredentialField name={old?.credential} />
        <Field
          label="Options"
          name="options"
          rows={3}
          defaultValue={formatOptions(old?.options)}
          placeholder='{"anon": true}'
        />
      </FormDialog>,
    );
  }

  return (
    <>
      <p class="muted">A mount gives every cell a Path to a folder or a bucket.</p>
      <ul>
        {notebook.settings.mounts.map((mount) => (
          <SettingRow
            key={mount.name}
            name={mount.name}
            detail={`${mount.mode === "rw" ? "read and write" : "read only"}${mount.pin ? ", pinned" : ""}`}
            onEdit={() => edit(mount)}
            onRemove={() => notebook.removeEntry("mounts", mount.name)}
          >
            <small>{mount.uri}</small>
          </SettingRow>
        ))}
      </ul>
      <div class="actions start">
        <Button icon={Plus} onClick={() => edit()}>
          Add mount
        </Button>
      </div>
    </>
  );
}
