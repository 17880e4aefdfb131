import type { Display } from "../protocol.generated";
import { plural } from "../ui/format";
import { Grid } from "./Grid";
import { firstRows } from "./view";

/** The rows that a table's display carries, for a page that has no server. */
export function TablePreview({ display }: { display: Display }) {
  const page = firstRows(display);
  if (!page) return null;
  return (
    <div class="table-viewer">
      <Grid page={page} />
      <div class="table-bar">
        {page.texts.length < page.total && `The first ${page.texts.length} of `}
        {plural(page.total, "row")}, {plural(page.width, "column")}
      </div>
    </div>
  );
}
