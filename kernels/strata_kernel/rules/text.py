"""What a string or a path probably refers to."""

import re

from strata_kernel.rules import words

# Text in which a library may look up any word as a variable: SQL, a model formula, and the set-up
# that `timeit` is given.
SQL = re.compile(r"\b(select|describe|summarize|pivot|copy)\b|^\s*from\s", re.IGNORECASE)
FORMULA = re.compile(r"^[^\n~]*[\w)]\s*~\s*[\w(-][^\n~]*$")
IMPORTS_FROM_NOTEBOOK = re.compile("__main__ import ")
# A variable in a pandas query.
AT_VARIABLE = re.compile(r"(?<![\w@])@([^\W\d]\w*)")
# A single SQL statement that only reads, and the start of one that writes.
READING_QUERY = re.compile(
    r"(?:\s|--.*|\()*(?:select|with|from|describe|summarize|show|explain|pivot|values)\b[^;]*;?\s*$",
    re.IGNORECASE,
)
WRITING_QUERY = re.compile(
    r"\s*(?:create|insert|update|delete|drop|alter|attach|set)\s", re.IGNORECASE
)
# Text that makes native code use the network, or read the date.
REMOTE_URL = re.compile(
    r"(?:^|['\"])(?:s3a?|gcs|gs|az|abfss?|hdfs|hf|postgres\w*|mysql|mssql|snowflake)[\w+]*://"
    r"|'https?://\S+\.(?:csv|parquet|json)\w*'"
)
TODAY = re.compile(r"\bcurrent_(?:date|timestamp)\b|\bnow\(\)", re.IGNORECASE)
# An argument that makes a date's constructor read the clock.
TODAY_WORD = re.compile(r"^(?:now|today)$", re.IGNORECASE)
# The ways in which a SQL cell reads the clock without calling a function.
SQL_CLOCK = re.compile(
    r"\b(?:current_(?:date|time|timestamp)|localtime|localtimestamp)\b|'(?:now|today)'",
    re.IGNORECASE,
)

# A program that gains privileges, which it cannot do once a user's system calls are filtered.
PRIVILEGED_PROGRAM = re.compile(r"\b(?:sudo|doas|pkexec)\b|!\s*su\s")
# A mode in which `open` writes.
WRITE_MODE = re.compile(r"^(?:[wax][bt]?\+?|r[bt]?\+b?)$")
# The scheme of a URL that names a local file.
FILE_URL = re.compile(r"^(?:file://|(?:sqlite|duckdb)[\w+]*:///)")
# Text with an extension or a slash, which is taken for a path even if no such file exists.
FILE_LIKE = re.compile(r"[^\s.]\.[A-Za-z]\w{0,11}$|[\w.~]/|^/\w")
# Files that a writer updates instead of replacing, and the suffixes of their write-ahead logs.
DATABASE_SUFFIXES = (".db", ".sqlite", ".sqlite3", ".duckdb", ".ddb")
JOURNAL_SUFFIXES = ("-wal", ".wal")
# Folders that hold no data of a cell's: the system's, caches under the home folder, and caches
# that an environment variable names.
SYSTEM_FOLDERS = words(
    """/bin /sbin /lib /lib64 /usr/bin /usr/sbin /usr/lib /usr/lib64 /usr/libexec /usr/include
    /usr/share /usr/local/bin /usr/local/sbin /usr/local/lib /usr/local/include /usr/local/share
    /var/cache /var/run /run/systemd /etc/ssl /etc/pki /etc/fonts /etc/ld.so.cache
    /etc/localtime /etc/passwd /etc/group /etc/hosts /etc/host.conf /etc/resolv.conf /etc/gai.conf
    /etc/ld.so.preload /etc/nsswitch.conf /etc/os-release /etc/mime.types /etc/selinux"""
)
# What libraries keep in /dev/shm for their own processes.
LIBRARY_SHARED_MEMORY = re.compile(
    r"/dev/shm/(?:sem\.|psm_|pym-|joblib_|loky|torch_|nccl-|cuda\.|plasma|__KMP_|\.org\.chromium)"
)
# Unix sockets that hold no data: the system's, a desktop's, and libraries' to their own processes.
PLUMBING_SOCKET = re.compile(
    r"^/(?:var/)?(?:run/(?:nscd|systemd|dbus|nvidia|user/\d+/(?:bus|wayland|pulse))|lib/sss/)"
    r"|^/dev/log$|/\.X11-unix/|/pymp-|/torch-shm-dir-|/nvidia-mps/|^\0(?:listener-|cuda-|/tmp/dbus)"
)
CACHE_FOLDERS = words(
    """.cache .config/matplotlib .config/fontconfig .matplotlib .fonts .local/share/fonts
    .duckdb .nv .triton Library/Caches"""
)
INSTALLATION_PARTS = words("bin lib lib64 include share etc ssl conda-meta pyvenv.cfg")
CACHE_VARIABLES = words("XDG_CACHE_HOME MPLCONFIGDIR")
