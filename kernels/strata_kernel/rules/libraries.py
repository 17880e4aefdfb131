"""What is known of particular libraries, by package or module name."""

import re
import sys

from strata_kernel.rules import words

# A function of theirs that is called for its result does not change its arguments, unless `calls`
# lists it. One of the second group never does.
RETURN_NEW_VALUES = words(
    """math statistics json re copy os pathlib datetime time numpy pandas polars pyarrow scipy
    sklearn statsmodels duckdb"""
)
ONLY_SHOW_VALUES = words("pprint logging matplotlib seaborn plotly altair IPython tqdm")
# A cell that uses one of these may depend on any installed package.
INSPECT_PACKAGES = words("importlib importlib_metadata pkg_resources pkgutil pip watermark")
# Left out of a value's packages, because pickles name them whatever the value is.
IN_EVERY_PICKLE = words("builtins __main__ copyreg cloudpickle strata_kernel")

# A cell that uses one of these may list a folder that it does not name.
BROWSE_FOLDERS = words("os pathlib glob shutil")
# These open files through Python, or else only those whose path they are given. Where system calls
# cannot be seen, a cell that uses any other package depends on all files within its reach.
OPEN_ONLY_NAMED_FILES = (
    frozenset(sys.stdlib_module_names)
    - words("ctypes _ctypes concurrent multiprocessing dbm shelve tkinter")
) | words(
    """numpy pandas matplotlib matplotlib_inline mpl_toolkits seaborn scipy sklearn statsmodels
    sympy plotly altair networkx PIL IPython ipywidgets tqdm requests yaml dateutil pydantic"""
)
# These reach a server without an audit event, so a cell that uses one is volatile.
NATIVE_CLIENTS = words("psycopg psycopg2 MySQLdb pyodbc oracledb pymssql connectorx grpc")
# The threads of these modules do nothing between cells.
IDLE_THREADS = words("tqdm._monitor")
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

# A plain kernel has imported these before any cell could set an environment variable.
LOADED_WITH_THE_KERNEL = words("IPython ipykernel jupyter_client traitlets tornado zmq pygments")

# Configuring one of these affects a cell whether or not the cell uses it.
AFFECT_EVERY_CELL = words("builtins IPython sys")
# Configuring one of these does not affect the other standard modules.
UNUSED_BY_THE_STANDARD_LIBRARY = words("logging")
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
    r"|(?:random|numpy|torch)\..*(?:seed(?:_all)?|set_?state)$)"
)
# Their seeding functions set only generators that a probe records.
SEED_ONLY_PROBED_GENERATORS = words("transformers lightning lightning_fabric pytorch_lightning")
# Calls that configure nothing, even when their result is discarded and no effect can be seen.
NOT_CONFIGURATION = re.compile(
    r"^(?:(?:matplotlib|pylab|seaborn|numpy|pandas|scipy|sklearn|math|statistics|itertools|operator"
    r"|functools|random|heapq|bisect|json|pickle|csv|re|os|posix|posixpath|pathlib|shutil|gc"
    r"|subprocess|pprint|tqdm|threading|multiprocessing|asyncio|unittest|doctest|timeit|IPython)\."
    r"|time\.sleep$|torch\.(?:save|nn|cuda)|sys\.std(?:out|err)\."
    r"|.*\.(?:debug|info|warning|error|exception|critical|log\w*|show|close|flush|assert\w*)$)"
)
# Configuring one of these by a call changes no other package.
CONFIGURE_ONLY_THEMSELVES = words(
    """altair duckdb faker jax joblib loguru matplotlib mpmath nltk optuna plotly polars sklearn
    sympy torch xarray yaml"""
)
# Their settings are all probed or made by plain statements, so their state need not be compared.
STATE_IS_KNOWN = words("IPython matplotlib numpy pandas polars pyarrow scipy seaborn sklearn torch")
# What these keep for each thread is a cache, or is probed.
NO_THREAD_LOCAL_SETTINGS = words("matplotlib numpy pandas polars pyarrow scipy seaborn")
# A call into one of these changes no setting unseen, so a cell that uses it may start early.
HIDE_NO_SETTINGS = STATE_IS_KNOWN | words(
    """PIL altair catboost dateutil joblib lightgbm mpl_toolkits networkx plotly pytz statsmodels
    sympy tqdm xgboost"""
)
# While one of their context managers is entered, nothing differs but for that object.
CONTEXTS_ARE_RESOURCES = words(
    """_io _thread builtins bz2 concurrent contextlib gzip io lzma multiprocessing os pathlib socket
    sqlite3 subprocess tarfile tempfile threading time tqdm zipfile"""
)
COUNTER_NAME = re.compile("counter|creation|serial$|(?:next|last)_?id", re.IGNORECASE)
CACHE_NAME = re.compile("cache|memo(?!ry)", re.IGNORECASE)

# These read the date only to stamp what they make or print, and entropy only to name things.
STAMP_THE_TIME = words(
    """IPython ipykernel jupyter_client strata_kernel comm logging loguru structlog tqdm rich optuna
    matplotlib openpyxl xlsxwriter statsmodels dateutil zipfile tarfile gzip http _strptime"""
)
MAKE_IDS = words(
    "IPython ipykernel jupyter_client strata_kernel comm joblib multiprocessing plotly pandas"
)
# These look at frames, or compile text, but never to find a variable of the notebook's.
INSPECT_FRAMES_ONLY = words(
    """IPython traitlets codeop ast asyncio collections dataclasses enum functools importlib logging
    _frozen_importlib _frozen_importlib_external threading traceback warnings"""
)

# Distributions whose pickles another version either loads rightly, or refuses with an error.
PORTABLE_PICKLES = words("numpy pandas pyarrow python-dateutil pytz")
