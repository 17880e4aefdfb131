"""Widget cells: lines of `name = control(literals)`, which compile to plain assignments."""

from __future__ import annotations

import ast
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from strata.analysis.results import StaticAnalysis
from strata.languages.program import CompileContext, Program
from strata.notebook.annotations import Diagnostic
from strata.notebook.document import Cell, Notebook
from strata_kernel.common.records import digest

MAX_TEXT_CHARACTERS = 100_000
_MAX_NUMBER = 1e300


class Control(Struct, frozen=True):
    """One input of a widget cell, such as a slider."""

    kind: Literal["slider", "number", "dropdown", "text", "checkbox"]
    params: dict[str, Any]
    default: Any

    def accept(self, value: Any) -> Any:
        """Convert a client's value to the one that cells get. Raises ValueError if invalid."""
        match self.kind:
            case "checkbox":
                _require(type(value) is bool, "true or false")
            case "text":
                fits = type(value) is str and len(value) <= MAX_TEXT_CHARACTERS
                _require(fits, f"text of up to {MAX_TEXT_CHARACTERS:,} characters")
            case "dropdown":
                options = self.params["options"]
                same = [o for o in options if o == value and _is_number(o) == _is_number(value)]
                _require(bool(same), "one of its options")
                return same[0]
            case _:
                return self._number(value)
        return value

    def _number(self, value: Any) -> float:
        low, high = self.params.get("min", -math.inf), self.params.get("max", math.inf)
        _require(_is_number(value) and low <= value <= high, f"a number from {low} to {high}")
        # JSON does not tell 2 from 2.0, so the way the control is written decides.
        if any(type(each) is float for each in (*self.params.values(), self.default)):
            return float(value)
        return int(value) if value == int(value) else value

    def value(self, chosen: Any) -> Any:
        """The user's choice, or the default if an edit has since made that choice invalid."""
        try:
            return self.accept(chosen)
        except ValueError:
            return self.accept(self.default)


def prepare(cell: Cell, notebook: Notebook, context: CompileContext) -> Program:
    controls, errors = read_controls(cell.source)
    values = current_values(controls, context.control_values)
    code = "\n".join(f"{name} = {value!a}" for name, value in values.items())
    analysis = StaticAnalysis(binds=frozenset(values), sure=tuple(values))
    if errors:
        refusal = f"Line {errors[0].line}: {errors[0].message}"
        return Program(code or "pass", cell.source, analysis, diagnostics=errors, refusal=refusal)
    return Program(code, digest(list(values)), analysis, {"controls": digest(code)})


def current_values(controls: Mapping[str, Control], chosen: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each.value(chosen.get(name, each.default)) for name, each in controls.items()}


def read_controls(source: str) -> tuple[dict[str, Control], list[Diagnostic]]:
    """The valid controls by name, and a diagnostic for each other line."""
    controls: dict[str, Control] = {}
    errors = []
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        message, line = getattr(error, "msg", "it cannot be read"), getattr(error, "lineno", None)
        return {}, [Diagnostic("error", "syntax_error", message, line or 1)]
    for statement in statements:
        try:
            name, control = _parse_control(statement)
            if name in controls:
                raise ValueError(f"{name} has a control already")
            controls[name] = control
        except ValueError as error:
            errors.append(Diagnostic("error", "widget_invalid", str(error), statement.lineno))
    return controls, errors


def _parse_control(statement: ast.stmt) -> tuple[str, Control]:
    match statement:
        case ast.Assign([ast.Name(name)], ast.Call(ast.Name(kind), args, kwargs)) if (
            kind in _CONTROLS
        ):
            try:
                arguments = [ast.literal_eval(each) for each in args]
                keywords = {each.arg or "**": ast.literal_eval(each.value) for each in kwargs}
                inspect.signature(_CONTROLS[kind]).bind(*arguments, **keywords)
            except (TypeError, ValueError):
                names = ", ".join(inspect.signature(_CONTROLS[kind]).parameters)
                raise ValueError(f"{kind} takes literals for {names}") from None
            try:
                control = _CONTROLS[kind](*arguments, **keywords)
                control.accept(control.default)
            except ValueError as error:
                raise ValueError(f"{kind} {name} {error}") from None
            return name, control
    raise ValueError(f"each line is NAME = CONTROL(...), with one of {', '.join(_CONTROLS)}")


def _slider(min: Any, max: Any, step: Any = None, default: Any = None) -> Control:
    _require(_is_number(min) and _is_number(max) and min < max, "numbers with min below max")
    if step is None:
        is_whole = not any(type(each) is float for each in (min, max, default)) and max - min > 1
        step = 1 if is_whole else 10.0 ** math.floor(math.log10(max - min) - 2)
    _require(_is_number(step) and step > 0, "a step above 0")
    params = {"min": min, "max": max, "step": step}
    return Control("slider", params, min if default is None else default)


def _number(default: Any = None, min: Any = None, max: Any = None) -> Control:
    params = {name: each for name, each in (("min", min), ("max", max)) if each is not None}
    _require(all(map(_is_number, params.values())), "numbers for min and max")
    if default is None:
        default = sorted([params.get("min", -math.inf), 0, params.get("max", math.inf)])[1]
    return Control("number", params, default)


def _dropdown(options: Sequence[Any], default: Any = ...) -> Control:
    is_list = isinstance(options, list | tuple) and len(options) > 0
    is_plain = is_list and all(
        _is_number(each) or isinstance(each, str | bool | None) for each in options
    )
    _require(is_plain, "a list of strings or numbers")
    return Control(
        "dropdown", {"options": list(options)}, options[0] if default is ... else default
    )


_CONTROLS: dict[str, Callable[..., Control]] = {
    "slider": _slider,
    "number": _number,
    "dropdown": _dropdown,
    "checkbox": lambda default=False: Control("checkbox", {}, default),
    "text": lambda default="": Control("text", {}, default),
}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _MAX_NUMBER


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"takes {what}")
