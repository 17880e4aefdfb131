import { useContext } from "preact/hooks";
import { CellIdContext, HostContext } from "../sandbox/host";
import { useAsync } from "../ui/hooks";
import { Notice } from "../ui/Notice";
import type { MimeBundle } from "./mime";

/** Outputs that run code or embed a page, and widgets. What draws them is loaded on first use. */
export function Sandbox({ bundles }: { bundles: MimeBundle[] }) {
  const loadHost = useContext(HostContext);
  const cellId = useContext(CellIdContext);
  const { value, error } = useAsync(
    () => Promise.all([loadHost(), import("../sandbox/ActiveOutputs")]),
    [loadHost],
  );
  if (error) return <Notice tone="error">This output could not be drawn: {error}</Notice>;
  if (!value) return null;
  const [host, { ActiveOutputs }] = value;
  return <ActiveOutputs {...{ host, cellId, bundles }} />;
}
