// The only script of an exported report that is not compressed. It starts src/report/main.tsx.
{
  const report = JSON.parse(document.querySelector("body > [type='application/json']").textContent);
  const packed = document.querySelectorAll("body > [type='application/gzip']");

  const unpack = async (name) => {
    if (!Object.hasOwn(report.assets, name)) return null;
    const { index, type } = report.assets[name];
    const binary = atob(packed[index].textContent);
    const bytes = new Uint8Array(binary.length).map((_, at) => binary.charCodeAt(at));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    return new Blob([await new Response(stream).arrayBuffer()], { type });
  };

  unpack("report/report.js")
    .then((file) => file.text())
    .then((code) => new Function(`${code}\nreturn strataReport`)().start(report, unpack));
}
