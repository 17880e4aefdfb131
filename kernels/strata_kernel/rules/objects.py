"""What is known of particular types, each written as "package.Name". Subclasses count too."""

import re

from strata_kernel.rules import words

# The object itself cannot change, although what it holds may.
IMMUTABLE = words(
    """datetime.date datetime.time datetime.timedelta datetime.tzinfo decimal.Decimal
    fractions.Fraction numpy.dtype numpy.generic numpy.ufunc pandas.ExtensionDtype pathlib.PurePath
    pyarrow.DataType pyarrow.Schema pyarrow.Table pyarrow.Array pyarrow.ChunkedArray re.Match
    re.Pattern sympy.Basic typing._Final uuid.UUID"""
)
# Subclasses of an immutable type that can change after all.
MUTABLE_SUBCLASSES = words("numpy.void")
# Merely using one can change it. The same holds for every iterator.
MUTATE_ON_READ = words(
    "collections.defaultdict queue.Queue asyncio.Queue random.Random numpy.RandomState"
    " numpy.Generator"
)
# These pickle without an error, but there is no use in loading the copy to compare it.
PICKLE_UNFAITHFULLY = words("ipywidgets.Widget numpy.memmap")
# These view other objects' memory only while this attribute is true.
VIEWS_ONLY_IF = {"PIL.Image": "readonly"}
# Packages whose pickles need not be loaded back and compared.
FAITHFUL_PACKAGES = words("matplotlib mpl_toolkits numpy pandas pyarrow sympy")
# Packages whose pickles hold all the native state of their objects, which no comparison can see.
FAITHFUL_NATIVE_PACKAGES = words(
    """_catboost _loss PIL cftime jax jaxlib ml_dtypes polars pydantic_core scipy sklearn
    statsmodels tokenizers torch"""
)
# These make a tuple class to describe each class of the notebook's, and never compare it with one.
MAKE_ANONYMOUS_TUPLES = words("attr")
# These cannot be pickled, yet using one leaves nothing in it that a later cell could see.
NO_HIDDEN_STATE = words(
    """_thread.lock _thread.RLock builtins.dict_keys builtins.dict_values builtins.dict_items
    builtins.traceback re.Match sqlite3.Row weakref.ReferenceType"""
)
# Their data is at the other end of a connection. For a widget, that is the browser.
REMOTE_CLIENTS = words(
    """botocore.BaseClient ipywidgets.Widget psycopg.BaseConnection psycopg2.connection
    pymysql.Connection snowflake.SnowflakeConnection socket.socket"""
)
# Through these, setting a widget's trait reaches its callbacks.
CALLBACK_HOLDERS = words(
    "ipywidgets.Widget ipywidgets.CallbackDispatcher traitlets.link traitlets.directional_link"
)
# Packages whose instances are searched for paths and queries in their attributes.
RECORD_PACKAGES = words("__main__ types argparse")
# Library objects that configure their library, and the dotted name that stands for each.
LIBRARY_HANDLES = {"IPython.InteractiveShell": "IPython.shell", "logging.Logger": "logging.logger"}
# Connections, the calls that run a query on one, and those that take all of its result.
CONNECTIONS = words("_duckdb.DuckDBPyConnection duckdb.DuckDBPyConnection sqlite3.Connection")
RUN_QUERY = words("execute query sql")
READ_QUERY = words("read_database read_sql read_sql_query")
TAKE_ROWS = words(
    """df fetch_arrow_table fetch_df fetchall fetchdf fetchnumpy fetchone pl show to_arrow_table
    to_df"""
)
# A query that gives one row at most: a single aggregate over a table, or one with that limit.
ONE_ROW_QUERY = re.compile(
    r"(?!.*\b(?:group|over|union|unnest)\b)\s*select\s+(?:count|sum|min|max|avg)\s*\("
    r"|.*\blimit\s+1\s*;?\s*$",
    re.IGNORECASE | re.DOTALL,
)
# What makes a query change something, although it starts as one that reads.
QUERY_WITH_EFFECT = re.compile(
    r"\b(?:insert|update|delete|merge|into|analyze|nextval|setseed|random|uuid|sample)\b",
    re.IGNORECASE,
)
# The packages of a figure's parts, and the attributes that lead from a part towards its figure.
FIGURE_PACKAGES = words("matplotlib mpl_toolkits")
LINKS_TO_FIGURE = ("_parent_figure", "figure", "ax", "axis")
