"""Prompt cells. The kernel renders the slots, and the server, which has the keys, asks a model."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from strata.ai.chat import Chat, Message, ModelError
from strata.ai.endpoints import Endpoint, choose_endpoint
from strata.analysis.results import StaticAnalysis
from strata.languages import program
from strata.languages.program import CompileContext, Program, ServiceContext
from strata.notebook.annotations import Annotations, Diagnostic, without_annotations
from strata.notebook.document import Cell, Notebook
from strata.notebook.errors import CellError
from strata_kernel.common.records import digest

_SLOT = re.compile(r"\{\{((?:(?!\{\{).){0,1000}?)\}\}", re.DOTALL)
_ALLOWED_METHODS = ("head", "tail", "describe")
_DEFAULT_ATTEMPTS, _MAX_ATTEMPTS = 3, 20
_REQUEST_ANNOTATIONS = ("model", "temperature", "max_tokens", "output", "output_schema")


def prepare(cell: Cell, notebook: Notebook, context: CompileContext) -> Program:
    settings = cell.annotations
    body = without_annotations(cell.source, "prompt")
    if not body.strip():
        return Program("", "")
    name, name_diagnostics = program.result_variable(cell, "prompt_name_invalid", "reply")
    slots, diagnostics = _slots(body)
    texts = _SLOT.split(body.strip())[::2]
    reads = dict.fromkeys((variable for variable, _ in slots), 0)
    analysis = StaticAnalysis(reads=reads, binds=frozenset({name}), sure=(name,))
    # Ignoring a malformed setting would send a different request from the one that was meant.
    request_lines = {settings.lines.get(key) for key in _REQUEST_ANNOTATIONS}
    malformed = [each for each in settings.diagnostics if each.line in request_lines]
    errors = [f"Line {each.line}: {each.message}" for each in (*diagnostics, *malformed)]
    diagnostics += name_diagnostics
    code = f"{name} = {program.kernel_call('prompts', 'complete', slots)}"
    wants_json = settings.output == "json" or settings.output_schema is not None
    identity = digest(
        code, texts, settings.system, settings.temperature, wants_json, settings.output_schema
    )
    try:
        endpoint = choose_endpoint(
            context.models,
            context.inherited,
            context.variables,
            notebook.manifest.ai,
            settings.model,
            context.confined,
        )
    except ModelError as error:
        errors.append(str(error))
    compiled = Program(code, identity, analysis, diagnostics=diagnostics)
    if errors:
        return replace(compiled, refusal=errors[0])
    prompt = _PromptService(texts, settings, wants_json, endpoint)
    model = digest(endpoint.url, endpoint.model, prompt.max_tokens)
    return replace(compiled, context={"model": model}, services={"prompt": prompt.complete})


class _PromptService(Struct, frozen=True):
    """The server-side half of a prompt cell, which sends the rendered prompt to the model."""

    texts: Sequence[str]  # The literal text between the slots.
    settings: Annotations
    wants_json: bool
    endpoint: Endpoint

    @property
    def max_tokens(self) -> int:
        return self.settings.max_tokens or self.endpoint.max_tokens

    async def complete(self, run: ServiceContext, rendered: list[str]) -> dict[str, Any]:
        from strata.ai.client import answer
        from strata.notebook.ws_payloads import CellOutputDeltaPayload

        def on_progress(attempt: int, kind: Any, text: str) -> None:
            run.emit(
                CellOutputDeltaPayload(cell_id=run.cell_id, attempt=attempt, kind=kind, text=text)
            )

        settings, endpoint = self.settings, self.endpoint
        texts, slots = map(run.redactor.code, self.texts), map(run.redactor.text, rendered)
        pairs = zip(texts, [*slots, ""], strict=True)
        chat = Chat(
            [Message("user", "".join(text + slot for text, slot in pairs))],
            self.max_tokens,
            run.redactor.code(settings.system or ""),
            settings.temperature,
            self.wants_json,
            settings.output_schema,
        )
        key = digest(endpoint.url, endpoint.model, chat)
        if (cached := run.recall(key)) is not None:
            return cached
        attempts = min(settings.validate_retries or _DEFAULT_ATTEMPTS, _MAX_ATTEMPTS)
        try:
            value = await answer(endpoint, chat, attempts, on_progress)
        except ModelError as error:
            raise CellError(str(error)) from None
        reply = {"value": value, "json": chat.json}
        run.keep(key, reply)
        return reply


def _slots(body: str) -> tuple[list[tuple[str, str]], list[Diagnostic]]:
    """Each valid `{{ slot }}` as (variable, expression), and a diagnostic for each invalid one."""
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
    """The variable that a slot reads. Raises ValueError if the slot could run arbitrary code."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(owner, attribute) if not attribute.startswith("_"):
            return _variable_of(owner)
        case ast.Subscript(owner, ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant())):
            return _variable_of(owner)
        case ast.Call(ast.Attribute(owner, method), [] | [ast.Constant(int())], []):
            if method in _ALLOWED_METHODS:
                return _variable_of(owner)
    raise ValueError
