import { signal } from "@preact/signals";
import { X } from "lucide-preact";
import { Fragment, type ComponentChildren, type VNode } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { Button, IconButton } from "./Button";
import { Field, Form } from "./Form";
import "./overlays.css";

const current = signal<VNode | null>(null);
let shown = 0;

export function showDialog(dialog: VNode): void {
  // With a key of its own, it takes nothing over from a dialog that it replaces.
  current.value = <Fragment key={shown++}>{dialog}</Fragment>;
}

/** Closes at once, so that the caller's next step finds the page active and focus returned. */
export function closeDialog(): void {
  document.querySelector("dialog")?.close();
  current.value = null;
}

export function DialogHost() {
  return current.value;
}

interface DialogProps {
  title: string;
  variant?: "wide" | "palette";
  children: ComponentChildren;
}

export function Dialog({ title, variant, children }: DialogProps) {
  const element = useRef<HTMLDialogElement>(null);
  useLayoutEffect(() => {
    const dialog = element.current!;
    if (dialog.open) return;
    dialog.showModal();
    dialog.querySelector<HTMLElement>("input, textarea, [data-initial]")?.focus();
  });
  return (
    <dialog
      ref={element}
      class={variant}
      aria-label={title}
      onCancel={closeDialog}
      onMouseDown={(event) => event.target === element.current && closeDialog()}
    >
      <header>
        <h2>{title}</h2>
        <IconButton icon={X} label="Close" onClick={closeDialog} />
      </header>
      <div class="dialog-body">{children}</div>
    </dialog>
  );
}

/** A dialog around one form. It closes when `submit` succeeds, and shows why when it fails. */
export function FormDialog(props: {
  title: string;
  variant?: "wide";
  action: string;
  danger?: boolean;
  submit: (values: Record<string, string>) => unknown;
  children: ComponentChildren;
}) {
  const { title, variant, submit, ...form } = props;
  return (
    <Dialog title={title} variant={variant}>
      <Form
        {...form}
        submit={async (values, element) => {
          await submit(values);
          if (element.isConnected) closeDialog(); // Or another dialog may be open by now.
        }}
        extra={
          <Button onClick={closeDialog} data-initial>
            Cancel
          </Button>
        }
      />
    </Dialog>
  );
}

export function showNameDialog(
  title: string,
  value: string,
  submit: (text: string) => unknown,
): void {
  showDialog(
    <FormDialog title={title} action="Save" submit={({ name = "" }) => submit(name)}>
      <Field label="Name" name="name" defaultValue={value} required />
    </FormDialog>,
  );
}
