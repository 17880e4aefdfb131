"""What is known of particular libraries, by package or module name."""

import sys

# Their functions do not change their arguments, except for those that `calls` lists.
LEAVE_ARGUMENTS_ALONE = frozenset(sys.stdlib_module_names) | {
    *("numpy", "pandas", "polars", "pyarrow", "scipy", "sklearn", "statsmodels", "duckdb"),
    *("matplotlib", "seaborn", "plotly", "altair", "IPython", "tqdm"),
}
# A cell that uses one of these may list a folder that it does not name.
BROWSE_FOLDERS = frozenset({"os", "pathlib", "glob", "shutil"})
# An effect that contains one of these may change what a later import does.
AFFECT_LATER_IMPORTS = ("environ", "putenv", "sys.path", "dotenv", "%state")
