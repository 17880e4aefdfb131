import { Log } from "../outputs/Console";
import { Traceback } from "../outputs/Traceback";
import { Tabs } from "../ui/Tabs";
import type { Traits } from "./models";
import type { ViewProps, Views } from "./view";

function Box({ traits, renderChild }: ViewProps) {
  return traits.children.map((id: string) => renderChild(id));
}

function Stack({ traits, renderChild }: ViewProps) {
  const id = traits.children[traits.selected_index];
  return id ? renderChild(id) : null;
}

function Tab(props: ViewProps) {
  const { children, titles, selected_index } = props.traits;
  return (
    <>
      <Tabs
        label="Tabs"
        names={children.map((_: string, index: number) => titles[index] || String(index))}
        selected={selected_index}
        onSelect={(index) => props.model.set({ selected_index: index })}
      />
      <Stack {...props} />
    </>
  );
}

function Accordion({ model, traits, renderChild }: ViewProps) {
  return traits.children.map((id: string, index: number) => {
    const open = index === traits.selected_index;
    return (
      <details key={id} open={open}>
        <summary
          onClick={(event) => {
            event.preventDefault();
            model.set({ selected_index: open ? null : index });
          }}
        >
          {traits.titles[index] || index}
        </summary>
        {open && renderChild(id)}
      </details>
    );
  });
}

/** Holds nbformat outputs. */
function Output({ traits, renderBundle }: ViewProps) {
  return traits.outputs.map(({ output_type, name, text, traceback, data, metadata }: Traits) => {
    if (output_type === "stream") return <Log text={text} stream={name} />;
    if (output_type === "error") return <Traceback text={traceback.join("\n")} />;
    return renderBundle({ data, metadata: metadata ?? {} });
  });
}

export const CONTAINERS: Views = {
  Box,
  HBox: Box,
  VBox: Box,
  GridBox: Box,
  Stack,
  Tab,
  Accordion,
  Output,
};
