/** The entry of an exported report. It draws over the script-free page that the file starts as. */
import "../styles/theme.css";
import "../styles/base.css";
import { render } from "preact";
import { EmbeddedPictures } from "../outputs/pictures";
import type { Display } from "../protocol.generated";
import { HostContext, type OutputHost } from "../sandbox/host";
import { setTypesetter } from "./maths";
import { printWhenDrawn } from "./printing";
import type { Report, ReportDisplay, Unpack } from "./report";
import { ReportPage } from "./ReportPage";

export async function start(report: Report, unpack: Unpack): Promise<void> {
  const text = async (name: string) => (await (await unpack(name))?.text()) ?? "";
  const names = ["frame.html", "report/report.css", "report/maths.css", "report/maths.js"];
  const [srcdoc, styles, mathsStyles, maths] = await Promise.all(names.map(text));
  if (maths) setTypesetter(new Function(`${maths}\nreturn strataMaths`)());
  await completeDisplays(report, text);

  const host = embeddedHost(report, srcdoc!, unpack);
  const loadHost = async () => host;
  const page = document.createElement("div");
  document.querySelector("body > main")!.replaceWith(page);
  document.querySelector("head > style")!.textContent = styles! + mathsStyles;
  render(
    <HostContext.Provider value={loadHost}>
      <EmbeddedPictures.Provider value={report.pictures}>
        <ReportPage report={report} unpack={unpack} />
      </EmbeddedPictures.Provider>
    </HostContext.Provider>,
    page,
  );
  if (location.hash === "#print") await printWhenDrawn();
}

/** Put back what the file holds elsewhere, to be smaller. */
async function completeDisplays({ cells }: Report, text: (name: string) => Promise<string>) {
  const images = [...document.querySelectorAll<HTMLImageElement>("img[data-figure]")];
  const urls = new Map(images.map((image) => [image.dataset.figure, image.src]));
  const complete = async ({ display, figures, large }: ReportDisplay) => {
    for (const [mime, key] of Object.entries(figures)) display.data_urls[mime] = urls.get(key)!;
    for (const [keys, name] of large) {
      const step = (holder: Display["data"], key: string) =>
        (Object.hasOwn(holder, key) ? holder[key] : {}) as Display["data"];
      keys.slice(0, -1).reduce(step, display.data)[keys.at(-1)!] = JSON.parse(await text(name));
    }
  };
  const outputs = cells.flatMap((cell) => cell.outputs);
  await Promise.all(outputs.filter((output) => output.kind === "display").map(complete));
}

function embeddedHost({ cells, hides_code }: Report, srcdoc: string, unpack: Unpack): OutputHost {
  const assets = new Map<string, Promise<Blob | null>>();
  return {
    frame: { srcdoc },
    hidesCode: hides_code,
    asset(name) {
      if (!assets.has(name)) assets.set(name, unpack(name));
      return assets.get(name)!;
    },
    displaysThrough: (cellId) =>
      cells
        .slice(0, cells.findIndex(({ id }) => id === cellId) + 1)
        .flatMap(({ outputs }) => outputs)
        .flatMap((output) => (output.kind === "display" ? [output.display] : [])),
  };
}
