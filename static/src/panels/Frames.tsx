import type { InspectResultPayload } from "../protocol.generated";
import { classes } from "../ui/format";

type Props = Pick<InspectResultPayload, "frames" | "frame" | "variables"> & {
  onSelect: (frame: number) => void;
};

/** A failed or paused cell's call stack, and the variables of the chosen frame. */
export function Frames({ frames, frame: chosen, variables, onSelect }: Props) {
  return (
    <>
      <ol class="frames" aria-label="Call stack">
        {frames?.map(({ file, line, function: name, code, is_library }, index) => (
          <li>
            <button
              class={classes(is_library && "muted")}
              aria-current={index === chosen}
              title={`${file}:${line}`}
              onClick={() => onSelect(index)}
            >
              <span class="clipped">
                <strong>{name}</strong> {file.split("/").at(-1)}:{line}
              </span>
              <code class="clipped">{code}</code>
            </button>
          </li>
        ))}
      </ol>
      <dl class="frame-variables" aria-label="Variables of the frame">
        {Object.entries(variables ?? {}).map(([name, text]) => (
          <>
            <dt>{name}</dt>
            <dd class="clipped" title={text}>
              {text}
            </dd>
          </>
        ))}
      </dl>
    </>
  );
}
