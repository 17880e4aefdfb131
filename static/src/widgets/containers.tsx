import { Bundle } from "../outputs/Bundle";
import { Log } from "../outputs/Console";
import { Traceback } from "../outputs/Traceback";
import { Tabs } from "../ui/Tabs";
import type { Traits } from "./models";
import { Widget, type ViewProps, type Views } from "./Widget";

function Box({ traits }: ViewProps) {
  return traits.children.map((id: string) => <Widget key={id} id={id} />);
}

function Stack({ traits }: ViewProps) {
  const id = traits.children[traits.selected_index];
  return id ? <Widget key={id} id={id} /> : null;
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

function Accordion({ model, traits }: ViewProps) {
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
        {open && <Widget id={id} />}
      </details>
    );
  });
}

/** Holds nbformat outputs. */
function Output({ traits }: ViewProps) {
  return traits.outputs.map(({ output_type, name, text, traceback, data, metadata }: Traits) => {
    if (output_type === "stream") return <Log text={text} stream={name} />;
    if (output_type === "error") return <Traceback text={traceback.join("\n")} />;
    return <Bundle bundle={{ data, metadata: metadata ?? {} }} />;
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
