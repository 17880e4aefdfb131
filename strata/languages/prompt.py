"""Prompt cells. The kernel renders the slots, and the server, which has the keys, asks a model."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from strata.ai.chat import Chat, Message, ModelError
from strata.ai.endpoints import Endpoint, choose_endpoint
from strata.analysis.results import StaticAnalysis
from strata.languages.program import (
    CompileContext,
    Program,
    ServiceContext,
    is_variable,
    kernel_call,
)
from strata.notebook.annotations import Annotations, Diagnostic, without_annotations
from strata.notebook.document import Cell, Notebook
from strata.notebook.errors import CellError
from strata_kernel.common.records import digest

_SLOT = re.compile(r"\{\{((?:(?!\{\{).){0,1000}?)\}\}", re.DOTALL)
_CALLS = ("head", "tail", "describe")
_ATTEMPTS, _MOST_ATTEMPTS = 3, 20
_SHAPING = ("model", "temperature", "max_tokens", "output", "output_schema")


def prepare(cell: Cell, notebook: Notebook, context: CompileContext) -> Program:
    notes = cell.annotations
    body = without_annotations(cell.source, "prompt")
    if not body.strip():
        return Program("", "")
    name = notes.name if notes.name and is_variable(notes.name) else "result"
    slots, diagnostics = _slots(body)
    texts = _SLOT.split(body.strip())[::2]
    reads = dict.fromkeys((variable for variable, _ in slots), 0)
    facts = StaticAnalysis(reads=reads, binds=frozenset({name}), sure=(name,))
    faults = [f"Line {each.line}: {each.message}" for each in diagnostics]
    # Going on without a setting that cannot be read would give an answer to another question.
    shaping = {notes.lines[key] for key in _SHAPING if key in notes.lines}
    faults += [f"Line {d.line}: {d.message}" for d in notes.diagnostics if d.line in shaping]
    if notes.name and name != notes.name:
        message = f"{notes.name!r} is no variable name, so the reply is in `result`"
        diagnostics.append(Diagnostic("info", "prompt_name_invalid", message, notes.lines["name"]))
    code = f"{name} = {kernel_call('prompts', 'complete', slots)}"
    wants_json = notes.output == "json" or notes.output_schema is not None
    identity = digest(code, texts, notes.system, notes.temperature, wants_json, notes.output_schema)
    try:
        table = notebook.manifest.ai
        endpoint = choose_endpoint(
            context.models,
            context.inherited,
            context.variables,
            table,
            notes.model,
            context.confined,
        )
    except ModelError as error:
        faults.append(str(error))
    if faults:
        return Program(code, identity, facts, diagnostics=diagnostics, refusal=faults[0])
    prompt = _Prompt(texts, notes, wants_json, endpoint)
    return Program(
        code,
        identity,
        facts,
        {"model": digest(endpoint.url, endpoint.model, prompt.max_tokens)},
        diagnostics,
        services={"prompt": prompt.complete},
    )


class _Prompt(Struct, frozen=True):
    texts: Sequence[str]  # What stands around the slots.
    notes: Annotations
    wants_json: bool
    endpoint: Endpoint

    @property
    def max_tokens(self) -> int:
        return self.notes.max_tokens or self.endpoint.max_tokens

    async def complete(self, call: ServiceContext, rendered: list[str]) -> dict[str, Any]:
        from strata.ai.answers import answer
        from strata.notebook.ws_payloads import CellOutputDeltaPayload

        def tell(attempt: int, kind: Any, text: str) -> None:
            call.emit(
                CellOutputDeltaPayload(cell_id=call.cell_id, attempt=attempt, kind=kind, text=text)
            )

        notes, endpoint = self.notes, self.endpoint
        pairs = zip(self.texts, [*rendered, ""], strict=True)
        chat = Chat(
            [Message("user", "".join(text + slot for text, slot in pairs))],
            self.max_tokens,
            notes.system or "",
            notes.temperature,
            self.wants_json,
            notes.output_schema,
        )
        key = digest(endpoint.url, endpoint.model, chat)
        if (known := call.recall(key)) is not None:
            return known
        attempts = min(notes.validate_retries or _ATTEMPTS, _MOST_ATTEMPTS)
        try:
            reply = {"value": await answer(endpoint, chat, attempts, tell), "json": chat.json}
        except ModelError as error:
            raise CellError(str(error)) from None
        call.keep(key, reply)
        return reply


def _slots(body: str) -> tuple[list[tuple[str, str]], list[Diagnostic]]:
    """Each slot's variable and expression, and what is wrong with the others."""
    slots, diagnostics = [], []
    for match in _SLOT.finditer(body):
        try:
            tree = ast.parse(match[1].strip(), mode="eval").body
            slots.append((_variable_of(tree), ast.unparse(tree)))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            message = (
                f"{match[0][:80]} cannot be filled: a slot takes a variable, its attributes and "
                "items, and .head(), .tail() or .describe()"
            )
            line = body.count("\n", 0, match.start()) + 1
            diagnostics.append(Diagnostic("error", "prompt_slot_invalid", message, line))
    return slots, diagnostics


def _variable_of(node: ast.expr) -> str:
    """Raises ValueError for an expression that could run anything else."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(owner, attribute) if not attribute.startswith("_"):
            return _variable_of(owner)
        case ast.Subscript(owner, ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant())):
            return _variable_of(owner)
        case ast.Call(ast.Attribute(owner, method), [] | [ast.Constant(int())], []):
            if method in _CALLS:
                return _variable_of(owner)
    raise ValueError
