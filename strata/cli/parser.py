"""Every command of `strata`, with its options and the name of its handler."""

from __future__ import annotations

import re
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any, NoReturn

from strata.cli import outcome
from strata.cli.options import (
    add_command,
    add_group,
    add_parameter_options,
    add_python_option,
    add_report_options,
    assign_positionals,
    count,
    joined_pair,
    on_notebook,
    on_target,
    seconds,
    shielded,
)

_FORCE = "ignore the cache, and run every cell"
_NO_SYNC = "use the environment as it is, even if pyproject.toml has changed"


def parse(arguments: Sequence[str]) -> Namespace:
    parser = build_parser(arguments[0] if arguments else None)
    if problem := joined_pair(arguments):
        parser.exit(outcome.SETUP, f"error: {problem}\n")
    args, extra = parser.parse_known_args(_with_default_command(shielded(arguments), parser))
    command = getattr(args, "parser", parser)
    if unknown := [word for word in extra if word.startswith("-") or "words" not in args]:
        command.error(f"unrecognized arguments: {' '.join(unknown)}{_instead(unknown[0], command)}")
    if getattr(args, "interpreter", None) and getattr(args, "server", None):
        command.error("--python cannot change a running server; give it to strata-notebook")
    if "words" in args:
        assign_positionals(command, args, args.words + extra)
    return args


def _instead(word: str, command: ArgumentParser) -> str:
    """The end of the message about an argument that a command does not take."""
    import difflib

    options = re.findall(r"--[\w-]+", command.format_help())
    if not word.startswith("-"):  # As in `papermill IN OUT`.
        return f"; to write a file, give --out {word}" if "--out" in options and "." in word else ""
    name = word.partition("=")[0]
    close = [each for each in options if each.lstrip("-").startswith(name.lstrip("-"))]
    close = close or difflib.get_close_matches(name, options, n=1, cutoff=0.7)
    return f"; did you mean {close[0]}?" if close else ""


def _with_default_command(words: list[str], parser: ArgumentParser) -> list[str]:
    """`strata results PATH` is short for `strata results list PATH`."""
    if words[:1] != ["results"]:
        return words
    commands = {*parser.get_default("results_commands"), "-h", "--help"}
    return ["results", "list", *words[1:]] if commands.isdisjoint(words[1:2]) else words


def build_parser(wanted: str | None = None) -> ArgumentParser:
    """It may lack commands other than the `wanted` one, as adding all would slow a cached run."""
    parser = _Parser(prog="strata", description="Run, edit and convert Strata notebooks.")
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="show the version")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    commands.add_parser("serve", help="start the server, as strata-notebook does")
    _notebook_commands(commands)
    if wanted in commands.choices:
        return parser
    _transfer_commands(commands)
    on_target(commands, "status", "cells.status", "show each cell's status, and its cause")
    on_target(commands, "dag", "cells.dag", "show which cells depend on which")
    _cell_commands(add_group(commands, "cell", "list, edit and run single cells"))
    dep = add_group(commands, "dep", "add or remove a package")
    add = on_target(dep, "add", "cells.change_dependency", "add a requirement", "package")
    add.add_argument("--cell", metavar="ID", help="add it to the Python of this cell's kernel")
    add.set_defaults(action="add")
    remove = on_target(dep, "rm", "cells.change_dependency", "remove a package", "package")
    remove.set_defaults(action="remove", cell=None)
    history = add_group(commands, "history", "get back an overwritten or deleted source")
    on_target(history, "list", "cells.list_versions", "list kept versions, newest first", "cell?")
    on_target(history, "restore", "cells.restore_version", "bring a version back", "version")
    results = add_group(commands, "results", "list and compare cells' results, and keep named ones")
    _results_commands(results)
    _named_result_commands(results)
    parser.set_defaults(results_commands=list(results.choices))
    cache = add_group(commands, "cache", "show or clear a notebook's stored results")
    on_notebook(cache, "show", "stores.show_cache", "show the size of the stored results")
    on_notebook(
        cache, "clear", "stores.clear_cache", "delete the stored results, but not the history"
    )
    _kernel_commands(commands)
    _client_commands(commands)
    _api_key_commands(add_group(commands, "apikey", "manage a service's API keys"))
    summary = "print the code that gives a shell Tab completion for strata"
    completion = add_command(commands, "completion", "completion.print_script", summary)
    completion.add_argument("shell", choices=("bash", "zsh", "fish"))
    return parser


def _notebook_commands(commands: Any) -> None:
    new = add_command(commands, "new", "notebooks.new", "make an empty notebook", "human")
    new.add_argument("name", metavar="NAME")
    new.add_argument("--parent", default=".", metavar="DIR", help="where to put its folder")
    new.add_argument("--python", metavar="X.Y", help="default: the version that runs Strata")
    new.add_argument("--no-env", action="store_true", help="leave the environment for later")
    new.add_argument("--no-git", action="store_true", help="write no .gitignore")
    new.add_argument(
        "--project-mount",
        nargs="?",
        const="project",
        metavar="NAME",
        help="give cells the parent folder as a pinned, read-only Path (default name: project)",
    )
    run = on_notebook(commands, "run", "run.run", "run every cell that needs it")
    run.add_argument("--force", action="store_true", help=_FORCE)
    run.add_argument("--no-sync", action="store_true", help=_NO_SYNC)
    run.add_argument("--timeout", type=seconds, metavar="S", help="for cells that set none")
    run.add_argument("--quiet", action="store_true", help="show only failures and the summary")
    run.add_argument("--watch", action="store_true", help="stay, and run what each save changes")
    run.add_argument("--inplace", action="store_true", help="save the outputs in the .ipynb")
    add_parameter_options(run)
    add_report_options(run.add_argument_group("what the files of --out show"))
    on_notebook(commands, "validate", "notebooks.validate", "check a notebook without running it")
    summary = "name a folder's cell files after their cells, and configure ruff for them"
    on_notebook(commands, "tidy", "notebooks.tidy", summary)


def _transfer_commands(commands: Any) -> None:
    import_ = add_command(commands, "import", "notebooks.import_", "make a notebook from a file")
    import_.add_argument("file", metavar="FILE", help="an .ipynb, a percent script or a snapshot")
    import_.add_argument("--out", metavar="DIR", help="default: beside FILE, named after it")
    import_.add_argument("--check-deps", action="store_true", help="install its packages now")
    export = add_command(commands, "export", "notebooks.export", "write a notebook and its outputs")
    export.add_argument("directory", nargs="?", default=".", metavar="PATH")
    add_python_option(export)
    formats = ("markdown", "html", "ipynb", "script", "zip", "snapshot")
    export.add_argument("--to", choices=formats, help="default: as --out ends, else markdown")
    export.add_argument("--out", metavar="FILE", help="default: standard output")
    export.add_argument("--force", action="store_true", help="overwrite any but HTML and Markdown")
    export.add_argument("--include-inactive-variants", action="store_true")
    add_report_options(export)
    export.add_argument(
        "--include",
        choices=("all", "selected", "none"),
        default="selected",
        help="which stored results a snapshot carries",
    )
    export.add_argument("--cells", default="", metavar="A,B", help="the selected cells")


def _cell_commands(cell: Any) -> None:
    on_target(cell, "list", "cells.list_cells", "show every cell")
    show = on_target(cell, "show", "cells.show", "show one cell", "cell?")
    show.add_argument("--var", metavar="NAME", help="show the cell that defines this instead")
    add = on_target(cell, "add", "cells.add", "add a cell, by default last")
    source = add.add_mutually_exclusive_group(required=True)
    source.add_argument("-c", "--code")
    source.add_argument("--file", help="- is standard input; a file in cells/ is adopted in place")
    add.add_argument("--after", metavar="ID")
    add.add_argument("--language", metavar="L", help="default: as --file ends, else python")
    add.add_argument("--run", action="store_true")
    edit = on_target(cell, "edit", "cells.edit", "replace a cell's source", "cell")
    edit.add_argument("--file", required=True, help="- is standard input")
    annotate = on_target(cell, "annotate", "cells.annotate", "change its annotations", "cell")
    annotate.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    annotate.add_argument("--unset", action="append", default=[], metavar="KEY")
    on_target(cell, "rm", "cells.remove", "delete a cell", "cell")
    move = on_target(cell, "mv", "cells.move", "move a cell", "cell")
    move.add_argument("--to", type=count, required=True, metavar="INDEX", help="counted from 0")
    run = on_target(cell, "run", "cells.run", "run a cell and what it needs", "cell")
    mode = run.add_mutually_exclusive_group()
    mode.add_argument("--rerun", action="store_true", help="ignore this cell's cache")
    mode.add_argument("--force", action="store_true", help="run only it, on the stored inputs")
    run.add_argument("--replay", action="store_true", help="allow replays that repeat side effects")
    on_target(cell, "cancel", "cells.cancel", "stop a server's running or queued cell", "cell")
    on_target(cell, "keep", "cells.keep", "keep what a stopped cell had done", "cell")
    test = on_target(cell, "test", "cells.test", "run a cell's tests", "cell")
    test.add_argument("--file", help="save this as its tests first")
    output = on_target(cell, "output", "cells.output", "save a cell's output", "cell")
    output.add_argument("--out", required=True, metavar="FILE")
    output.add_argument("--index", type=int, default=-1, metavar="N", help="default: the last")
    for command in (add, run, test):
        command.add_argument("--no-sync", action="store_true", help=_NO_SYNC)


def _results_commands(results: Any) -> None:
    summary = "list earlier results (the default command)"
    listing = on_target(results, "list", "results.list_results", summary, "cell?")
    listing.add_argument("--limit", type=count, metavar="N", help="default: 20, or 5 of each cell")
    diff = on_target(results, "diff", "results.diff", "compare two results, and say why", "cell")
    diff.usage = diff.usage.replace("CELL", "CELL [BEFORE [AFTER]]")
    diff.epilog = "A result is given by its number, its id or a commit. Default: the last two."
    diff.set_defaults(further_words=("before", "after"))
    diff.add_argument("--key", metavar="A,B", help="the columns that identify a table's row")
    diff.add_argument("--rows", type=count, default=10, metavar="N", help="how many of each kind")
    diff.add_argument("--out", metavar="FILE", help="also write HTML, with pictures side by side")


def _named_result_commands(results: Any) -> None:
    summary = "run what a variable needs, and keep it as the next version of a name"
    save = on_target(results, "save", "named.save", summary, "variable")
    save.add_argument("--as", dest="name", required=True, metavar="NAME")
    save.add_argument("--alias", action="append", default=[], help="point this alias at it")
    save.add_argument("--note", default="", metavar="TEXT")
    save.add_argument("--no-sync", action="store_true", help=_NO_SYNC)
    add_parameter_options(save, is_one_run=True)

    def add(group: Any, name: str, handler: str, summary: str, *words: str) -> ArgumentParser:
        command = add_command(group, name, f"named.{handler}", summary, "json")
        for word in words:
            shown = "NAME[@VERSION|@ALIAS]" if word == "reference" else word.upper()
            command.add_argument(word, metavar=shown)
        command.add_argument("--server", metavar="URL", help="use a running server's results")
        return command

    add(results, "names", "list_names", "list the named results")
    add(results, "show", "show", "show a version of a named result, and its lineage", "reference")
    add(results, "log", "log", "list a name's saves, alias moves and deletions", "name")
    alias = add_group(results, "alias", "set, move or remove an alias of a named result")
    move = add(alias, "set", "set_alias", "point an alias at a version", "reference", "alias")
    remove = add(alias, "rm", "remove_alias", "remove an alias", "name", "alias")
    summary = "delete NAME@3, or every version of NAME, for good"
    delete = add(results, "delete", "delete", summary, "reference")
    delete.add_argument("--yes", action="store_true", help="without it, nothing is deleted")
    for command in (move, remove, delete):
        command.add_argument("--author", metavar="NAME", help="for the log; default: your login")


def _kernel_commands(commands: Any) -> None:
    add_command(
        commands, "kernels", "kernels.list_kernels", "list the installed Jupyter kernels", "human"
    )
    summary = "open a Jupyter console on a copy of the state after a cell"
    console = add_command(commands, "console", "kernels.console", summary)
    console.add_argument("directory", nargs="?", default=".", metavar="PATH")
    console.add_argument("cell", nargs="?", metavar="CELL", help="default: the last")
    add_python_option(console)
    console.add_argument("--no-sync", action="store_true", help=_NO_SYNC)
    console.add_argument(
        "--replay", action="store_true", help="in another language, repeat cells that have effects"
    )


def _client_commands(commands: Any) -> None:
    summary = "serve a notebook to a coding agent, and print the agent's configuration"
    agent = add_command(commands, "agent", "agents.agent", summary, "human")
    agent.add_argument("directory", nargs="?", default=".", metavar="PATH")
    add_python_option(agent)
    agent.add_argument("--port", type=count, help="0 picks a free one")
    mcp = add_command(commands, "mcp", "agents.mcp", "speak MCP on standard input and output")
    mcp.add_argument("directory", nargs="?", metavar="PATH", help="a notebook, or a folder of them")
    add_python_option(mcp)
    mcp.add_argument("--port", type=count, help="also serve the web UI and the viewer there")
    mcp.add_argument("--server", metavar="URL", help="act through a running server instead")
    watch = add_command(
        commands, "watch", "remote.watch", "follow a server's notebook in the terminal"
    )
    watch.add_argument("directory", nargs="?", metavar="PATH", help="default: the current folder")
    watch.add_argument("--server", metavar="URL", help="default: this machine, at STRATA_PORT")
    watch.add_argument("--session", metavar="ID", help="join this session instead of opening PATH")
    watch.add_argument("--author", metavar="NAME", help="your name, as others see it")


def _api_key_commands(keys: Any) -> None:
    create = add_command(keys, "create", "stores.create_key", "make a key, and show it this once")
    create.add_argument("principal", metavar="PRINCIPAL")
    create.add_argument("--tenant")
    create.add_argument("--scope", action="append", default=[])
    create.add_argument("--description")
    create.add_argument("--expires-in-days", type=float, metavar="N")
    listing = add_command(keys, "list", "stores.list_keys", "list the keys", "human")
    listing.add_argument("--principal")
    revoke = add_command(keys, "revoke", "stores.revoke_key", "stop a key from working")
    revoke.add_argument("key_id", metavar="KEY_ID")
    for command in (create, listing, revoke):
        command.add_argument("--artifact-dir", metavar="DIR", help="default: STRATA_ARTIFACT_DIR")


class _Parser(ArgumentParser):
    """A parser that lists its commands when it is given none."""

    def error(self, message: str) -> NoReturn:
        if message.endswith("required: COMMAND"):
            self.exit(outcome.SETUP, self.format_help())
        super().error(message)


class _VersionAction(Action):
    """The `--version` option."""

    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # Too slow to import for every command.

        print(f"strata {version('strata-jupyter')}")
        parser.exit()
