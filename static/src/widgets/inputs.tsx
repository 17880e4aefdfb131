import { Pause, Play, Upload } from "lucide-preact";
import type { TargetedEvent } from "preact";
import { useEffect, useId, useRef, useState } from "preact/hooks";
import { Button, IconButton } from "../ui/Button";
import { toast } from "../ui/toasts";
import type { Traits } from "./models";
import type { ViewProps, Views } from "./view";

// Base64 adds a third, and the server takes frames of up to 16 MiB.
const MAX_UPLOAD_BYTES = 10_000_000;

/** How a trait is written in an input. `read` returns undefined for text that is not a value. */
interface Codec {
  write: (value: never) => string;
  read: (text: string) => unknown;
}

const TEXT: Codec = { write: String, read: String };
const number = (round: (value: number) => number): Codec => ({
  write: String,
  read: (text) => (text === "" ? undefined : round(Number(text))),
});
const pad = (value: number, digits = 2) => String(value).padStart(digits, "0");
const DATE: Codec = {
  write: (day: Traits | null) =>
    day ? `${pad(day.year, 4)}-${pad(day.month + 1)}-${pad(day.date)}` : "",
  read(text) {
    const [year, month = 1, date] = text.split("-").map(Number);
    return text ? { year, month: month - 1, date } : null;
  },
};
const TIME: Codec = {
  write: (time: Traits | null) => (time ? `${pad(time.hours)}:${pad(time.minutes)}` : ""),
  read(text) {
    const [hours, minutes] = text.split(":").map(Number);
    return text ? { hours, minutes, seconds: 0, milliseconds: 0 } : null;
  },
};

function field(type: string, { write, read }: Codec) {
  return function Field({ model, traits }: ViewProps) {
    const [typed, setTyped] = useState<string | null>(null);
    const listId = useId();
    const commit = (text: string) => {
      const value = read(text);
      if (value !== undefined && value !== model.traits.peek().value) model.set({ value });
    };
    type Changed = TargetedEvent<HTMLInputElement | HTMLTextAreaElement>;
    const shared = {
      "aria-label": traits.description || traits.placeholder,
      placeholder: traits.placeholder,
      value: typed ?? write(traits.value as never),
      onInput({ currentTarget: { value } }: Changed) {
        setTyped(value);
        if (traits.continuous_update) commit(value);
      },
      onChange({ currentTarget: { value } }: Changed) {
        setTyped(null);
        commit(value);
      },
    };
    if (type === "textarea") return <textarea rows={traits.rows} {...shared} />;
    const limits = type === "number" && {
      min: traits.min,
      max: traits.max,
      step: traits.step ?? "any",
    };
    return (
      <>
        <input
          type={type as "text"}
          list={listId}
          {...shared}
          {...limits}
          onKeyUp={({ key }) =>
            key === "Enter" && type === "text" && model.emit({ event: "submit" })
          }
        />
        <datalist id={listId}>
          {traits.options?.map((option: string) => (
            <option value={option} />
          ))}
        </datalist>
      </>
    );
  };
}

function Checkbox({ model, traits }: ViewProps) {
  return (
    <label>
      <input
        type="checkbox"
        checked={traits.value}
        onChange={(event) => model.set({ value: event.currentTarget.checked })}
      />
      {traits.description}
    </label>
  );
}

function PushButton({ model, traits, styleTraits }: ViewProps) {
  const toggles = "value" in traits;
  const tone = traits.button_style === "danger" ? "danger" : "primary";
  return (
    <Button
      tone={traits.button_style ? tone : undefined}
      style={{ backgroundColor: styleTraits.button_color, color: styleTraits.text_color }}
      aria-pressed={toggles ? traits.value : undefined}
      onClick={() =>
        toggles ? model.set({ value: !traits.value }) : model.emit({ event: "click" })
      }
    >
      {traits.description || traits.icon}
    </Button>
  );
}

function FileUpload({ model, traits }: ViewProps) {
  const input = useRef<HTMLInputElement>(null);
  async function upload(files: File[]) {
    if (files.reduce((total, { size }) => total + size, 0) > MAX_UPLOAD_BYTES) {
      return toast("An upload widget takes at most 10 MB at a time.", { failed: true });
    }
    const describe = async (file: File) => ({
      name: file.name,
      type: file.type,
      size: file.size,
      last_modified: file.lastModified,
      content: new Uint8Array(await file.arrayBuffer()),
    });
    model.set({ value: await Promise.all(files.map(describe)) });
  }
  return (
    <>
      <Button icon={Upload} onClick={() => input.current!.click()}>
        {traits.description} ({traits.value.length})
      </Button>
      <input
        ref={input}
        type="file"
        hidden
        accept={traits.accept}
        multiple={traits.multiple}
        onChange={(event) => upload([...event.currentTarget.files!])}
      />
    </>
  );
}

function Player({ model, traits }: ViewProps) {
  const { playing, value, step, min, max, repeat, interval } = traits;
  useEffect(() => {
    if (!playing) return;
    const atEnd = repeat ? { value: min } : { playing: false };
    const next = value + step <= max ? { value: value + step } : atEnd;
    const timer = setTimeout(() => model.set(next), interval);
    return () => clearTimeout(timer);
  }, [playing, value]);
  return (
    <IconButton
      icon={playing ? Pause : Play}
      label={playing ? "Pause" : "Play"}
      onClick={() => model.set({ playing: !playing, value: value + step > max ? min : value })}
    />
  );
}

export const INPUTS: Views = {
  Text: field("text", TEXT),
  Combobox: field("text", TEXT),
  Password: field("password", TEXT),
  Textarea: field("textarea", TEXT),
  ColorPicker: field("color", TEXT),
  IntText: field("number", number(Math.round)),
  BoundedIntText: field("number", number(Math.round)),
  FloatText: field("number", number(Number)),
  BoundedFloatText: field("number", number(Number)),
  DatePicker: field("date", DATE),
  Time: field("time", TIME),
  Checkbox,
  Button: PushButton,
  ToggleButton: PushButton,
  FileUpload,
  Play: Player,
};
