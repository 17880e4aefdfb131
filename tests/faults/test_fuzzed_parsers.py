"""Whatever text a parser gets, it answers with a result or a diagnostic, and never raises."""

import ast
import json
import keyword

from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from strata.languages.prompt import _slots
from strata.languages.widget import current_values, read_controls
from strata.notebook.annotations import _READERS, annotate, parse_annotations, without_annotations
from strata.notebook.errors import InvalidEdit
from strata.notebook.models import LANGUAGES
from strata.notebook.ws_payloads import CLIENT_PAYLOADS
from strata.server.broadcaster import encode_frame
from strata.server.errors import error_frame

QUICK = settings(max_examples=200, deadline=None, derandomize=True, database=None)

NUMBERS = ["0", "1", "-1", "2.5", "1e999", "5e-324", "1e299", "nan", "inf", "٣", "²", "9" * 5000]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
JSON = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


def soup(*words):
    """Text made mostly of a grammar's own words, so that it gets past the first check."""
    piece = st.sampled_from(words) | st.sampled_from(NUMBERS) | st.text(max_size=2)
    return st.lists(piece, max_size=6).map("".join)


KEYS = st.sampled_from([*_READERS, "nmae"])
VALUES = soup(
    *(" ", "=", ",", "x", "ttl=", "forever", "max_iter=", "carry=", "start_from=", "@iter=", "rw"),
    *("connection=", "write=", "s3://", "file://[", "{", "}", '{"type":', '"', "json", "(", "\0"),
)
ANNOTATED = st.lists(
    st.builds("{} @{} {}".format, st.sampled_from(["#", "#", "--"]), KEYS, VALUES), max_size=4
).map("\n".join)


@QUICK
@given(ANNOTATED, st.sampled_from(LANGUAGES))
def test_annotations(source, language):
    lines = source.count("\n") + 1
    faults = parse_annotations(source, language).diagnostics
    assert all(1 <= fault.line <= lines for fault in faults if fault.line)
    assert without_annotations(source, language).count("\n") + 1 == lines


@QUICK
@given(KEYS, VALUES)
def test_an_annotation_that_is_written_reads_back_and_stays_a_comment(key, value):
    try:
        source = annotate("x = 1", "python", [(key, value)])
    except InvalidEdit:
        return
    assert key in parse_annotations(source).lines
    assert ast.dump(ast.parse(source)) == ast.dump(ast.parse("x = 1"))
    assert annotate(source, "python", unset=[key]) == "x = 1"


SLOT = soup(
    "df", ".head(", ".tail()", ")", "[", "]", "'a'", "._x", ".a", "-", "f(", "{{", "\n", " "
)


@QUICK
@given(st.lists(st.builds("{}{{{{{}{}}}}}".format, SLOT, st.just("df"), SLOT), max_size=3))
def test_prompt_slots_only_look_into_one_variable(parts):
    body = "".join(parts)
    slots, faults = _slots(body)
    assert all(1 <= fault.line <= body.count("\n") + 1 for fault in faults)
    for variable, expression in slots:
        nodes = list(ast.walk(ast.parse(expression)))
        assert [node.id for node in nodes if isinstance(node, ast.Name)] == [variable]
        called = {node.func.attr for node in nodes if isinstance(node, ast.Call)}
        assert called <= {"head", "tail", "describe"}


LITERAL = st.sampled_from([*NUMBERS, "True", "None", "'a'", "[]", "[1, 'a']", "{[]}", "1j", "..."])
ARGUMENT = st.builds(
    "{}{}".format, st.sampled_from(["", "", "", "default=", "step=", "min=", "max=", "*"]), LITERAL
)
CONTROL = st.builds(
    "{} = {}({})".format,
    st.sampled_from(["x", "y", "é", "__debug__"]),
    st.sampled_from(["slider", "slider", "number", "dropdown", "text", "checkbox", "open"]),
    st.lists(ARGUMENT, max_size=3).map(", ".join),
)


@QUICK
@given(st.lists(CONTROL, min_size=1, max_size=2), JSON)
def test_widgets_always_come_down_to_plain_values(lines, chosen):
    controls, faults = read_controls("\n".join(lines))
    assert controls or faults
    values = current_values(controls, dict.fromkeys(controls, chosen))
    for name, value in values.items():
        assert name.isidentifier() and not keyword.iskeyword(name)
        assert ast.literal_eval(ascii(value)) == value == controls[name].accept(value)
    json.dumps([control.params for control in controls.values()], allow_nan=False)


@QUICK
@given(st.sampled_from(sorted(CLIENT_PAYLOADS)), st.data())
def test_a_frame_is_valid_or_gets_an_error_that_can_be_sent(kind, data):
    model = CLIENT_PAYLOADS[kind]
    payload = data.draw(st.dictionaries(st.sampled_from([*model.model_fields, "other"]), JSON))
    try:
        assert isinstance(model.model_validate(payload), model)
    except ValidationError as error:
        assert b'"error"' in encode_frame(error_frame(error), 1)
