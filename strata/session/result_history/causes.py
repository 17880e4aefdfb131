"""Why two results of a cell differ, followed up to the cells where that started."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from strata.cache.dependencies import (
    LOCATION,
    After,
    File,
    Name,
    NamedValue,
    NotebookValue,
    decode,
    decode_resource,
    encode,
)
from strata.cache.explain import (
    MOST_CAUSES,
    PACKAGES,
    environment_causes,
    input_cause,
    label,
    package_cause,
)
from strata.cache.history import Input, ResultRecord
from strata.cache.sweeps import is_same_source
from strata.environments.distributions import CODE, EVERYTHING
from strata.notebook.protocol.result_history import ChangeKind, ResultCause
from strata.session.result_history.log import HistoryReader
from strata.session.result_history.texts import line_diff

_MOST_DEPTH = 100
_LONGEST_QUOTED = 60
_MOST_NAMED_STEPS = 4
_OF_ALL_CELLS = ("parameter", "package")
_SEEN_BY_SEVERAL = (*_OF_ALL_CELLS, "file", "function")
_TIMER = "It read a timer."
_LISTINGS = ("listing", "glob", "tree", "names", "reach")


class CauseFinder:
    """The causes for pairs of results. `titles` has what to call each cell, in their order.

    Unless `shows_modules`, a function that changed comes without its diff.
    """

    def __init__(self, log: HistoryReader, titles: Mapping[str, str], shows_modules: bool) -> None:
        self._log, self._titles, self._shows_modules = log, titles, shows_modules
        self._places = {cell: place for place, cell in enumerate(titles)}
        self._known: dict[tuple[str, str], list[ResultCause]] = {}

    def between(self, old: ResultRecord, new: ResultRecord) -> list[ResultCause]:
        if old is new:
            return []
        causes = self._origins(old, new, 0)
        if not causes:
            message = "It ran again with the same source and inputs."
            return [ResultCause(kind="rerun", message=message, cell_id=new.cell)]
        told = [
            each.model_copy(update={"message": self._full_message(each, new.cell)})
            for each in causes
        ]
        for each in told:
            if each.kind == "function" and not self._shows_modules:
                each.diff = []
        return told

    def _full_message(self, cause: ResultCause, cell: str) -> str:
        """Its message as told of `cell`: where the change began, and what carried it down."""
        message, steps = cause.message, [*cause.through]
        if cause.cell_id != cell and cause.kind not in _OF_ALL_CELLS:
            title = self._titles.get(cause.cell_id, cause.cell_id)
            start = (
                message[0].lower() if message.startswith(("The ", "It ", "Its ")) else message[0]
            )
            message = f"In cell {title}, {start}{message[1:]}"
        if len(steps) > _MOST_NAMED_STEPS:
            steps[1:-1] = [f"{len(steps) - 2} more"]
        verb = "changed" if cause.certain else "may have changed"
        return f"{message} That {verb} {', then '.join(steps)}." if steps else message

    def _origins(self, old: ResultRecord, new: ResultRecord, depth: int) -> list[ResultCause]:
        if (key := (old.id, new.id)) not in self._known:
            self._known[key] = []
            found: dict[object, ResultCause] = {}
            for cause in (
                *_source(old, new),
                *self._inputs(old, new, depth),
                *_files(old, new, self._log),
                *self._environment(old, new),
                *_chance(old, new),
            ):
                place = None if cause.kind in _SEEN_BY_SEVERAL else cause.cell_id
                identity = place, cause.message, *cause.diff
                if identity not in found or self._rank(cause) < self._rank(found[identity]):
                    found[identity] = cause
            self._known[key] = list(found.values())[:MOST_CAUSES]
        return self._known[key]

    def _rank(self, cause: ResultCause) -> tuple[int, int]:
        """A change that came by several ways is told from its first cell, by the shortest."""
        place = 0 if cause.kind in _OF_ALL_CELLS else self._places.get(cause.cell_id, 0)
        return place, len(cause.through)

    def _inputs(self, old: ResultRecord, new: ResultRecord, depth: int) -> Iterator[ResultCause]:
        """What only one of them read follows from another change, and is left out."""
        for key, now in new.inputs.items():
            if (then := old.inputs.get(key)) is None or then.hash == now.hash:
                continue
            name = decode(key)
            (then, first), (now, second) = self._writer(key, then, old), self._writer(key, now, new)
            if then.is_parameter or now.is_parameter:
                yield _value_cause("parameter", f"The parameter {key}", key, then, now, new.cell)
                continue
            above: list[ResultCause] = []
            if first and second and first.cell == second.cell and depth < _MOST_DEPTH:
                above = self._origins(first, second, depth + 1)
            # Cells time themselves far more often than their results depend on that.
            for each in [each for each in above if each.message != _TIMER] or above:
                through = [*each.through, _step(name, then, now)]
                certain = each.certain and len(above) == 1
                yield each.model_copy(update={"through": through, "certain": certain})
            if not above:
                yield self._untraced(name, then, now, new.cell)

    def _writer(self, key: str, read: Input, by: ResultRecord) -> tuple[Input, ResultRecord | None]:
        if read.cell:
            return read, self._log.record(read.cell, read.trace)
        if read.is_parameter or read.hash is None or by.cell not in self._titles:
            return read, None
        cells = list(self._titles)
        if writer := self._log.writer_of(key, read.hash, cells[: cells.index(by.cell)]):
            return replace(read, cell=writer.cell, text=writer.variables[key].text), writer
        return read, None

    def _untraced(self, name: Name, then: Input, now: Input, cell: str) -> ResultCause:
        """For an input whose writers are two cells, or are not in the history."""
        if name is LOCATION:
            return ResultCause(kind="environment", message="Its folder was moved.", cell_id=cell)
        what = _step(name, Input(None), Input(None))
        cause = _value_cause("upstream", f"One of its inputs, {what},", what, then, now, cell)
        old, new = (self._titles.get(each.cell, each.cell) for each in (then, now))
        if old and new and old != new:
            cause.message += f" It came from cell {old}, and then from cell {new}."
        elif new or old:
            cause.message += f" It comes from cell {new or old}."
        return cause

    def _environment(self, old: ResultRecord, new: ResultRecord) -> Iterator[ResultCause]:
        packages_of, cell = self._log.packages_of, new.cell
        then, now = dict(old.context), dict(new.context)
        # For a Python cell, this part ends with Python's version. Otherwise it stands for all.
        pythons = [each.get(PACKAGES, "").partition(" ")[2] for each in (then, now)]
        if all(pythons) and pythons[0] != pythons[1]:
            yield _package(cell, "Python", *pythons)
            del then[PACKAGES], now[PACKAGES]
        for cause in environment_causes(then, now, packages_of):
            if name := cause.package:
                versions = (
                    packages_of(each.get(PACKAGES, "")).get(name, "") for each in (then, now)
                )
                yield _package(cell, name, *versions)
            else:
                yield ResultCause(kind="environment", message=cause.message, cell_id=cell)
        pins = old.distributions, new.distributions
        if any(EVERYTHING in each for each in pins):
            pins = dict(packages_of(old.environment)), dict(packages_of(new.environment))
        changed = {name for name in pins[0].keys() & pins[1] if pins[0][name] != pins[1][name]}
        for name in sorted(changed - {CODE + each for each in changed}):
            yield _package(cell, name.removeprefix(CODE), pins[0][name], pins[1][name])


def _source(old: ResultRecord, new: ResultRecord) -> Iterator[ResultCause]:
    if is_same_source(old.source, new.source):
        return
    message, diff = "The source changed. Its earlier text was not recorded.", []
    if old.text is not None and new.text is not None:
        message, diff = "The source changed.", line_diff(old.text, new.text).lines
    yield ResultCause(kind="source", message=message, cell_id=new.cell, diff=diff)


def _files(old: ResultRecord, new: ResultRecord, log: HistoryReader) -> Iterator[ResultCause]:
    is_same_code = bool(old.local_code) and old.local_code == new.local_code
    for key, now in new.files.items():
        if (then := old.files.get(key, now)) == now:
            continue
        resource = decode_resource(key)
        if encode(resource) in old.inputs.keys() & new.inputs:
            continue  # A cell above wrote it.
        cause = input_cause(resource, None)
        kind: ChangeKind = "environment" if cause.kind == "env_changed" else "file"
        message, name = cause.message, cause.path
        if cause.kind == "module_changed" and name:
            if is_same_code:
                continue
            if functions := list(_functions(name, old, new)):
                yield from functions
                continue
        elif isinstance(resource, NotebookValue):
            kind, message = "upstream", f"{label(resource)} changed."
        elif isinstance(resource, NamedValue):
            kind, name = "upstream", resource.reference
            old_version, new_version = (log.version_of(resource, each) for each in (then, now))
            is_known = old_version and new_version
            verb = f"went from version {old_version} to {new_version}" if is_known else "changed"
            message = f"The named result {name} {verb}."
        elif isinstance(resource, File) and name and resource.aspect in _LISTINGS:
            where = "matching" if resource.aspect == "glob" else "in"
            message = f"The files {where} {'its folder' if name == '.' else name} changed."
        elif name:
            verb = "was deleted" if now is None else "was created" if then is None else "changed"
            message = f"The file {name} {verb}."
        yield ResultCause(kind=kind, message=message, cell_id=new.cell, name=name)


def _functions(path: str, old: ResultRecord, new: ResultRecord) -> Iterator[ResultCause]:
    before, after = old.definitions.get(path, {}), new.definitions.get(path, {})
    for name, now in after.items():
        if (then := before.get(name)) and then.hash != now.hash:
            diff = line_diff(then.text, now.text).lines if then.text and now.text else []
            what = f"{name} in {path}" if name else f"The top level of {path}"
            yield ResultCause(
                kind="function",
                message=f"{what} changed.",
                cell_id=new.cell,
                name=f"{path}:{name}" if name else path,
                diff=diff,
            )


def _chance(old: ResultRecord, new: ResultRecord) -> Iterator[ResultCause]:
    if reason := old.volatile and new.volatile:
        message = f"It can give another result from the same inputs: {reason}."
        yield ResultCause(kind="volatile", message=message, cell_id=new.cell)
    if old.chance and new.chance:
        message = "It drew random numbers without a seed."
        yield ResultCause(kind="chance", message=message, cell_id=new.cell)
    if old.timers and new.timers:
        yield ResultCause(kind="chance", message=_TIMER, cell_id=new.cell)


def _package(cell: str, name: str, *pins: str) -> ResultCause:
    """A pin is a version, and after a space what else tells two builds apart."""
    then, now = (pin.partition(" ")[0] or None for pin in pins)
    message = package_cause(name, then, now).message
    if module := name.partition(" ")[2]:  # The pin says what provides this module.
        name, message, then, now = module, f"The module {module} came from elsewhere.", None, None
    return ResultCause(
        kind="package", message=message, cell_id=cell, name=name, before=then, after=now
    )


def _value_cause(
    kind: ChangeKind, subject: str, name: str, then: Input, now: Input, cell: str
) -> ResultCause:
    old, new = (each.text or ("unset" if each.hash is None else "") for each in (then, now))
    verb = f"went from {old} to {new}" if old and new and old != new else "changed"
    return ResultCause(
        kind=kind,
        message=f"{subject} {verb}.",
        cell_id=cell,
        name=name,
        before=then.text or None,
        after=now.text or None,
    )


def _step(name: Name, then: Input, now: Input) -> str:
    """An input, with its two values if they are short."""
    what = f"the run of cell {name.cell}" if isinstance(name, After) else label(name)
    is_short = then.text and now.text and len(then.text + now.text) <= _LONGEST_QUOTED
    return f"{what} from {then.text} to {now.text}" if is_short and then.text != now.text else what
