"""What is known of particular libraries, by package or module name."""

import re
import sys

from strata_kernel.rules import words

# Their functions do not change their arguments, except for those that `calls` lists.
LEAVE_ARGUMENTS_ALONE = frozenset(sys.stdlib_module_names) | words(
    """numpy pandas polars pyarrow scipy sklearn statsmodels duckdb matplotlib seaborn plotly altair
    IPython tqdm"""
)
# Left out of a value's packages, because pickles name them whatever the value is.
IN_EVERY_PICKLE = words("builtins __main__ copyreg cloudpickle strata_kernel")

# A cell that uses one of these may list a folder that it does not name.
BROWSE_FOLDERS = words("os pathlib glob shutil")
# Standard modules that, like any third-party package, may open a file without an audit event.
OPEN_FILES_NATIVELY = words("sqlite3 dbm shelve ctypes multiprocessing")
# These reach a server without an audit event, so a cell that uses one is volatile.
NATIVE_CLIENTS = words("psycopg psycopg2 MySQLdb pyodbc oracledb pymssql connectorx grpc")
# A command that one of these starts is the cell's, not a library's.
RUN_COMMANDS_FOR_CELLS = words("IPython ipykernel pexpect ptyprocess decorator")
# These list a folder only to search it, so the cell does not depend on the whole listing.
SEARCH_FOLDERS = words("glob pathlib shutil tempfile")
# These look for source files to show a warning or a traceback. The files are not the cell's data.
READ_SOURCE_FILES = words("linecache inspect")
# These read an environment variable on behalf of their caller.
FORWARD_ENVIRON_LOOKUPS = words("os collections _collections_abc posixpath")

# An effect that contains one of these may change what a later import does.
AFFECT_LATER_IMPORTS = ("environ", "putenv", "sys.path", "dotenv", "%state")
# Never imported before a cell asks for it: this one opens a browser.
NEVER_PREIMPORT = words("antigravity")
# Slow to import, and known not to extend the packages in `SELF_SUFFICIENT`. They may add a
# submodule to any other package, as Matplotlib adds `PIL.Image`.
SLOW_TO_IMPORT = words("matplotlib scipy sklearn statsmodels sympy plotly")
SELF_SUFFICIENT = SLOW_TO_IMPORT | words("numpy pandas polars pyarrow seaborn IPython")

# Configuring one of these affects a cell whether or not the cell uses it.
AFFECT_EVERY_CELL = words("builtins IPython sys")
# A cell that uses one of these can notice the settings of decimal, pandas or Matplotlib.
USE_DECIMAL = words("decimal _decimal")
USE_PANDAS = words("pandas geopandas seaborn statsmodels duckdb")
USE_MATPLOTLIB = words("matplotlib seaborn pylab")
# Matplotlib sets these itself on first use, and pyplot reads them after every cell.
AUTOMATIC_RC_PARAMS = words("backend backend_fallback interactive")
# Module attributes that fill themselves in on first use, or that IPython sets.
NOT_SETTINGS = words("tempdir inited last_type last_value last_traceback")
# IPython replaces attributes of these around every cell, so a change there means nothing.
PATCHED_BY_IPYTHON = words("sys builtins getpass")
# Functions of these modules work on the notebook's values and configure nothing. `open` is `io`'s.
HAVE_NO_SETTINGS = words("__main__ builtins io _io")
# Effects, spelled from the module's real name, that a probe records and so need no replay.
PROBED_EFFECT = re.compile(
    r"^(?:(?:os|posix)\.(?:environ|chdir)|sys\.(?:path|setrecursionlimit)|warnings\.|decimal\."
    r"|dotenv\.|numpy\..*(?:set_printoptions|seterr)$|pandas\..*(?:_option$|options\.)"
    r"|seaborn\.(?:\w+\.)?(?:re)?set|(?:matplotlib|pylab)\.(?:.*\.)?(?:rc|style\.|set_cmap)"
    r"|.*(?:seed|set_?state)$)"
)
