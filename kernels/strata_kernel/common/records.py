"""What the server and the kernel exchange for each cell: a `Request`, and a `Report`.

The typed dicts here travel as JSON, and `Group` is also stored in traces, so their keys are fixed.

Everything that a cell can read or write has a *name*. A variable goes by its own. Any other name
is one of the prefixes below and a subject, such as "@setup:logging". See `NameKind`.
"""

from __future__ import annotations

import sys
from collections.abc import Collection
from enum import Enum
from typing import Any, TypedDict

import xxhash

from strata_kernel.rules import libraries

CLASS = "@class:"  # A class that the notebook defines.
RESULT = "@result:"  # The value of a cell's last expression.
STATE = "@state:"  # Process state that a probe records and restores, such as the working folder.
SETUP = "@setup:"  # A library's configuration, which only a replay can restore.
FILE = "@file:"  # A file that a cell wrote.
VARIANT = "@variant:"  # A variable of one variant in a sweep.
KERNEL = "@kernel:"  # The whole state of a Jupyter kernel that we cannot trace.
GENERATORS = (f"{STATE}random", f"{STATE}numpy.random", f"{STATE}torch.random")

QUESTION = "\0strata:"  # Starts an input request that is for the server, not for a person.
LOAD, LOAD_BLOB = "load", "load_blob"  # The services behind `strata.load`. Any cell may ask.
LOAD_NAMED = "load_named"  # Likewise, for a named result.
MAKE_ROOM = "make_room"  # The service that evicts old results, for a value that would not fit.

# Messages between cells. The first has a `Request`, and comes before a widget's callbacks run.
RESUME, LATE_CHANGES = "strata_resume", "strata_late_changes_request"
CLOSE_WIDGETS = "strata_close_widgets"  # It lists those that no cell shows.
NO_WIDGETS = ("stream", "status")  # The kinds of output that cannot show or change a widget.

SUMMARIES = "variables"  # In a report's notes: a line about each variable that was written.
CAUGHT_INTERRUPT = "caught_interrupt"  # A note on a stopped cell that went on to its end.
NAMED_BY_DATA = "named_by_data"  # A note on a cell that found local code by a name in its data.
# Two of the values of `Report.volatile`.
RAN_A_COMMAND, USED_THE_NETWORK = "it ran a command", "it used the network"

VALUE_MIME = "application/vnd.strata.value+json"  # In a display: what kind of value it shows.

# Values of `Request.early`. If the kernel cannot hold back every effect, it refuses the first kind.
# It runs the second, and ends at the first effect that Python announces.
MUST_HOLD, MAY_HOLD = "must hold", "may hold"

LOCAL = "./"  # Starts the label of a package that is the user's own code, not an installed one.
# The prefixes of a setup's subject:
CONFIG_ONLY = "only:"  # Nothing outside that package was changed.
CONFIG_SEED = "seed:"  # A generator of that package was seeded, so each of its users changes it.


class NameKind(str, Enum):
    """A kind of name, other than a variable, that the kernel deals with."""

    CLASS = CLASS
    RESULT = RESULT
    STATE = STATE
    SETUP = SETUP

    def name_for(self, subject: str) -> str:
        return self + subject

    def matches(self, name: str) -> bool:
        return name.startswith(self)

    def subject_of(self, name: str) -> str:
        return name.removeprefix(self)


def is_variable(name: str) -> bool:
    return not name.startswith("@")


def variant_name(cell: str, variant: str, variable: str) -> str:
    return f"{VARIANT}{cell}:{variant}:{variable}"


class Trait(str, Enum):
    """A property of an alias group's values. The strings are what traces store."""

    MUTABLE = "mutable"
    STATELESS = "inert"  # A plain function or class: only assigning an attribute changes it.
    MUTATES_ON_READ = "touchy"  # An iterator, a defaultdict, a random generator.
    OPAQUE = "hidden"  # Pickle cannot see its state, so every reader counts as a writer.
    PLAIN = "plain"  # Large, and made only of built-in containers, numbers and text.
    LIBRARY = "library"  # A module, or something that lives in one.
    REOPENS = "reopens"  # It is stored as the way to open its file again.
    VOLATILE = "volatile"  # Using it consults the network or today's date.
    LOCAL_STATE = "stateful"  # It leads to a local module whose functions can change that module.
    CODE = "code"  # It holds notebook functions or classes. The rest are about that code.
    READS_ANY_GLOBAL = "dynamic"
    MUTATES_OBJECTS = "mutator"
    DRAWS_RANDOM = "random"
    SEEDS_GENERATOR = "seeds"
    SETS_PROCESS_STATE = "configures"
    MAKES_FOLDERS = "folders"


class Stored(TypedDict, total=False):
    """Where an alias group's values are stored."""

    inline: str  # A short pickle, as base64.
    pickle: str  # The blob that holds a longer one.
    buffers: list[str]  # The blobs of its out-of-band buffers.
    parts: list[int]  # How many of those blobs make each buffer, unless that is always one.
    code: str  # The blob of its functions' locations and sources, which are no part of the hash.
    # Below a sweep, a variable is made from other names instead of a pickle:
    alias: str  # It is the value of this name.
    gathered: dict[str, str]  # It is a dict from each variant to the value of that name.
    swept: list[str]  # The other such dicts, if the values are functions that read them.


class Group(TypedDict, total=False):
    """An alias group: values that share a mutable object, and so are stored and loaded together."""

    id: str
    hashes: dict[str, str]  # Each name in the group, and the hash of its value alone.
    stored: Stored  # Absent when only a replay can bring the values back.
    copied: Stored  # Instead, if they share memory that a load would not. No cell is given these.
    traits: list[str]  # Values of `Trait`.
    needs: list[str]  # The globals and classes that using the values may read.
    effects: list[str]  # How their code may configure a library. See `effects`.
    logs_to: list[str]  # For logging's configuration: the variables that hold its buffers.
    assigns: list[str]  # The globals that their code may bind.
    packages: list[str]  # The packages that they come from or use.
    paths: list[str]  # The files that using them may read.


class SavedAs(TypedDict):
    """What a named result has beyond a notebook's variable."""

    reference: str  # Its name and version.
    modules: dict[str, str]  # The source of the project's own modules, by path from `sys.path`.


class _MaybeSaved(TypedDict, total=False):
    """The optional part of a `StoredValue`."""

    saved: SavedAs


class StoredValue(_MaybeSaved):
    """A variable at the end of a notebook, with all that another process needs to load it."""

    name: str
    fingerprint: str  # Changes when the value does, or anything that its code reads.
    groups: dict[str, Group]  # By name: its own, and those of its classes and its code's globals.
    notebook: str
    folder: str  # Where the notebook's cells run, and its own modules are.
    blobs: str
    python: str  # The version that made it.
    versions: dict[str, str]  # Of the distributions that it uses.


ImportEnviron = tuple[str, "Group | None"]
"""`os.environ` at a package's first import: a hash of how it came to be, and its group."""


class Hints(TypedDict, total=False):
    """What static analysis found in the cell's source. See `StaticAnalysis`."""

    binds: list[str]  # The variables that it may bind or delete.
    imports: list[str]
    borrowed: dict[str, str]  # For `from module import name`: the variable and "module:name".
    getters: dict[str, str]  # For `name = library.function()`: the variable and the function.
    forward: list[str]  # Strings in its classes that may name another class.
    stars: list[str]  # The modules of `from module import *`.
    handed: dict[str, bool]  # Variables that it may give a library; true for a lambda's globals.
    paths: list[str]  # Strings that may be paths.
    magic_effects: bool  # It configures IPython in a way that no statement shows.
    lists_subclasses: bool  # It calls `__subclasses__`, which shows every class that is alive.
    looks_at: list[str]  # All the names that it loads, if its syntax changes nothing in place.
    # With those, its attributes. "()" follows one that is called with at most one positional
    # argument, and no `out`.
    takes: list[str]


class MountUse(TypedDict):
    """A mount that a cell names, or holds a path into."""

    name: str
    path: str
    index: str | None  # For a bucket: the file that lists its objects' versions.
    writable: bool
    pinned: bool  # Its content is taken as fixed, so reading it is no dependency.


class Request(TypedDict, total=False):
    """The state that a cell must see, sent in the metadata of its `execute_request`."""

    cell: str  # The cell's id.
    file: str  # Its file name, for tracebacks.
    count: int  # Its number in a top-to-bottom run.
    folder: str  # The notebook's folder.
    notebook: str  # The same, or its file if it is one.
    root: str  # The project's. A value that holds a path into it belongs to this checkout.
    cells_root: str  # Where `file` is, and every other cell's.
    blobs: str  # The folder that values are stored in.
    project: str  # If it runs in a copy of the project: the folder with the relay's socket.
    floor: int  # The bytes to leave free on its disk, if that is not the default.
    forever: bool  # Its result is never evicted, and so may use some of those.
    lineage: str  # A hash of the cell and its inputs, to identify values with no content hash.
    nonce: str  # Sets such values apart from an earlier run's, when a rerun is forced.
    values: dict[str, str]  # Each name to restore, and its group's id.
    mentioned: dict[str, str]  # More, to restore only if a library may look them up by name.
    mentioned_groups: dict[str, Group]
    unused_imports: list[str]  # The imports above whose names no cell reads.
    removed_imports: list[str]  # Those that its last run may have relied on, and that are gone.
    import_environs: dict[str, ImportEnviron]  # By package, if `os.environ` had changed by then.
    absent: list[str]  # Names that it reads and no cell above binds.
    aliases: dict[str, str]  # History variables such as `_`, and the result that each stands for.
    groups: dict[str, Group]  # By id.
    live: dict[str, list[str]]  # For a group of several names: those not rebound since.
    setups: dict[str, str]  # Each library configuration that must be in force, and its group's id.
    preload: list[str]  # What the cells above import.
    inputs: list[str]  # The sources of the cells above, for a cell that reads `In`.
    variables: dict[str, str]  # Environment variables for this cell alone.
    secrets: list[str]  # A value that contains one of these is never stored.
    keep_result: bool  # Whether to store the value of its last expression.
    observe: bool  # False leaves the namespace as the cell left it, and reports nothing.
    describe: bool  # Whether the reply is to describe the variables that it stored.
    hints: Hints
    mounts: list[MountUse]
    wrote: list[str]  # The files that it wrote last time.
    may_write: list[str]  # Paths in its source, if that visibly writes files.
    above: list[str]  # With either: the cells above it, whose open files stay open.
    early: str  # Set while its turn has not come: `MUST_HOLD` or `MAY_HOLD`.
    privileged: bool  # Some cell may run a program such as sudo.
    arguments: dict[str, Any]  # For the kernel-side code of the cell's kind.
    services: list[str]  # What that code may ask of the server.
    unattended: bool  # Input requests reach the server, but nobody is there to answer `input()`.
    provided: dict[str, str]  # Variables that it starts with, and the "module:function" for each.
    variant: str  # In a sweep: its writes go under this variant's names, and change nothing else.
    kept: list[str]  # Variables that count as the variant's even if it leaves them as they are.
    loop: tuple[str, str | None]  # For one pass of a loop: the carried variable, and when to stop.
    uses: list[str]  # For `RESUME`: the names through which callbacks may reach values.
    seen: int  # For `RESUME`: the number of the last `LateChange` that the server has.


class LateChange(TypedDict):
    """The values that a cell's threads, or its widgets' callbacks, changed after it had ended."""

    number: int
    cell: str
    groups: list[Group]
    summaries: dict[str, Any]


class Report(TypedDict, total=False):
    """What a cell did, or why it could not start, sent in the metadata of its `execute_reply`."""

    missing: list[str]  # Names that only a replay of their writers can provide.
    needs_restart: str  # Why this kernel can no longer be brought to the state asked for.
    holds_locks: bool  # With that: this kernel must have ended before the next one runs the cell.
    fault: str  # The traceback, if the tracer itself failed.
    error: str  # The message, if the cell failed outside its own code.
    notes: dict[str, Any]  # For the server's loops, sweeps and list of variables.
    groups: list[Group]  # What it wrote.
    deleted: list[str]
    mutated: list[str]  # What it changed in place. If it failed, all that it had changed by then.
    regrouped: list[str]  # Names read whose whole group the result depends on.
    observed: list[str]  # Process state that it read.
    packages: list[str]  # The packages that it used.
    libraries: list[str]  # The installed ones, with all that they import or tried to.
    modules: list[str]  # The paths among `files_read` that it only imported.
    extended_by: list[str]  # The `unused_imports` that may have extended a package that it used.
    looked_up: bool  # A library may have looked up the variables in `Request.mentioned`.
    location: bool  # Its results depend on where the notebook's folder is.
    chance: bool  # It drew random numbers that no seed decides.
    timers: list[str]  # The variables that it set to a timer's reading.
    files_read: dict[str, str | None]  # Fingerprints, by encoded `PathView`.
    files_written: dict[str, str | None]  # Fingerprints, by path.
    extended: list[str]  # The written files that it added to instead of replacing.
    temporary: list[str]  # Files that it made and deleted again.
    loaded: list[list[str]]  # For each `strata.load`: what it asked for, then the fingerprint.
    variables_read: list[str]  # Environment variables.
    environ: dict[str, str]  # Those that cells have set, as from a `.env` file. Some may be secret.
    signatures: dict[str, list[int | str]]  # Each file's signature and hash, to save rehashing it.
    volatile: str  # Why its result cannot be reused, if it cannot.
    blobs: list[str]  # Further blobs that its outputs refer to.
    late_changes: list[LateChange]  # Only in the reply to `LATE_CHANGES`.
    has_late_work: bool  # There may be some, even if no widget is used.
    has_threads: bool  # Cells have left threads or tasks running.
    has_open_files: bool
    resident: list[str]  # The ids of the groups with no stored form that this kernel now holds.


def digest(*parts: object) -> str:
    """A hash of plain values, by their repr."""
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def is_local(package: str) -> bool:
    return package.startswith(LOCAL)


def import_version(environ_hash: str | None, source: str | None = None) -> str:
    """The hash in an `ImportEnviron`. `source` is that of a cell which sets variables first."""
    return digest(environ_hash, source or False)


def is_third_party(package: str) -> bool:
    return not is_local(package) and package not in sys.stdlib_module_names


def observes_setup(
    subject: str, packages: Collection[str], libraries_used: Collection[str]
) -> bool:
    """Whether a cell that has run depends on a setup.

    `packages` are those that it used itself, and `libraries_used` all that those import too. A
    subject is a package's label. Without a prefix, the setup may have changed other packages.
    """
    if subject.startswith((CONFIG_ONLY, CONFIG_SEED)):
        package = subject.partition(":")[2]
        return package in packages or package in libraries_used
    if subject in libraries.AFFECT_EVERY_CELL:
        return True
    if subject in libraries.UNUSED_BY_THE_STANDARD_LIBRARY:
        return any(each == subject or is_local(each) or is_third_party(each) for each in packages)
    return any(map(is_local, packages)) if is_local(subject) else bool(packages)


def may_observe_setup(subject: str, packages: Collection[str]) -> bool:
    """The same before it runs, when nobody knows what its libraries will import."""
    if any(map(is_local, packages)):
        return True
    if subject.startswith(CONFIG_ONLY):
        return any(map(is_third_party, packages))
    return observes_setup(subject, packages, ())


def blobs_of(group: Group) -> list[str]:
    stored = group.get("stored", {})
    return [*filter(None, (stored.get("pickle"), stored.get("code"))), *stored.get("buffers", ())]
