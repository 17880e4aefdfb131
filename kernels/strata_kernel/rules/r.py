"""The R functions and patterns from which a cell's effects are predicted."""

import re

DELAYS_CODE = frozenset({"function", "\\", "~", "quote", "expression", "aes"})
BIND_THEIR_ARGUMENTS = frozenset(
    {"rm", "remove", "data", "set", "setDT", "setDF", "setnames", "setorder", "setkey", "setattr"}
)
BIND_ANYTHING = frozenset({"assign", "load", "source", "sys.source", "list2env", "eval", "ls"})
READ_ANYTHING = BIND_ANYTHING | {"get", "get0", "mget", "exists", "globalenv", ".GlobalEnv"}
VOLATILE = {
    **dict.fromkeys(("Sys.Date", "Sys.time", "today", "now"), "it asked for today's date"),
    **dict.fromkeys(("dbConnect", "dbGetQuery", "dbReadTable"), "it used a database or a service"),
    **dict.fromkeys(
        ("download.file", "install.packages", "GET", "POST", "req_perform", "curl", "read_html"),
        "it used the network",
    ),
}
URL = re.compile(r"(?:https?|ftps?|s3|gs)://")
WRITES_FILES = re.compile(r"write|save|png|pdf|svg|sink")  # Part of a function's name.
