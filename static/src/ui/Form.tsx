import { useSignal } from "@preact/signals";
import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { Button } from "./Button";
import { isEnter } from "./keys";
import { Notice } from "./Notice";
import { toast } from "./toasts";
import "./form.css";

interface FormProps {
  action: string;
  danger?: boolean;
  submit: (values: Record<string, string>, form: HTMLFormElement) => unknown;
  extra?: ComponentChildren;
  children: ComponentChildren;
}

/** A form that submits its named fields. A failure is shown in place and keeps what was typed. */
export function Form({ action, danger, submit, extra, children }: FormProps) {
  const pending = useSignal(false);
  const failure = useSignal<string | null>(null);

  async function send(form: HTMLFormElement) {
    pending.value = true;
    failure.value = null;
    try {
      await submit(Object.fromEntries(new FormData(form)) as Record<string, string>, form);
    } catch (error) {
      const { message } = error as Error;
      if (form.isConnected) failure.value = message;
      else toast(message, { failed: true }); // Its dialog was closed while the server worked.
    } finally {
      pending.value = false;
    }
  }

  return (
    <form
      class="form"
      onSubmit={(event) => {
        event.preventDefault();
        if (!pending.value) void send(event.currentTarget);
      }}
    >
      {children}
      {failure.value && <Notice tone="error">{failure.value}</Notice>}
      <div class="actions">
        {extra}
        <Button type="submit" tone={danger ? "danger" : "primary"} aria-busy={pending.value}>
          {action}
        </Button>
      </div>
    </form>
  );
}

export interface FieldProps {
  label: string;
  name: string;
  defaultValue?: string;
  placeholder?: string;
  hint?: string;
  required?: boolean;
  pattern?: string;
  secret?: boolean;
  /** Makes it a list to choose from. */
  options?: readonly string[];
  /** Makes it a box of several lines. */
  rows?: number;
  onChange?: (value: string) => void;
}

export function Field({ label, hint, options, rows, secret, onChange, ...input }: FieldProps) {
  const plain = { autocomplete: "off", spellcheck: false, ...input };
  const [chosen = options?.[0], setChosen] = useState(input.defaultValue);
  const choose = (option: string) => {
    setChosen(option);
    onChange?.(option);
  };
  function control() {
    if (options) {
      return (
        <select
          name={input.name}
          value={chosen}
          onChange={(event) => choose(event.currentTarget.value)}
        >
          {options.map((option) => (
            <option value={option}>{option}</option>
          ))}
        </select>
      );
    }
    if (rows) return <textarea rows={rows} {...plain} />;
    return secret ? <input type="password" {...plain} /> : <input {...plain} />;
  }
  return (
    <div class="field">
      <label>
        <span>{label}</span>
        {control()}
      </label>
      {hint && <small>{hint}</small>}
    </div>
  );
}

export function Switch(props: {
  label: string;
  checked: boolean;
  onChange: (on: boolean) => void;
}) {
  return (
    <label class="switch">
      <input
        type="checkbox"
        role="switch"
        checked={props.checked}
        onChange={(event) => props.onChange(event.currentTarget.checked)}
      />
      {props.label}
    </label>
  );
}

/** A text input that submits its text and clears on Enter. */
export function EnterInput(props: {
  label: string;
  placeholder?: string;
  disabled?: boolean;
  onEnter: (text: string) => void;
}) {
  return (
    <input
      aria-label={props.label}
      placeholder={props.placeholder ?? props.label}
      disabled={props.disabled}
      spellcheck={false}
      onKeyDown={(event) => {
        const input = event.currentTarget;
        if (!isEnter(event) || !input.value.trim()) return;
        props.onEnter(input.value.trim());
        input.value = "";
      }}
    />
  );
}
