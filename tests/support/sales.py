"""A small notebook with parameters."""

SALES = {
    "settings": "region = 'north'\nlimit = 2",
    "load": "rows = {'north': [1, 2, 3], 'south': [10, 20, 30]}",
    "total": "total = sum(rows[region][:limit])\nprint(region, total)",
}
ANNOTATED = SALES | {"settings": "# @parameters\n" + SALES["settings"]}


def ran(cells):
    """The ids of the cells that were no cache hit, in a run's JSON."""
    cells = cells.values() if isinstance(cells, dict) else cells
    return [cell["id"] for cell in cells if not cell["cache_hit"]]
