"""Finding a secret however an output spells it."""

import html
import io
import json
import random
from urllib.parse import quote, quote_plus

import pytest

from strata.notebook.redaction import Redactor
from strata.notebook.secrets import MASK, secrets_in_variables

SECRET = "hunter2-hunter2"
ESCAPES = {
    "plain": str,
    "repr": lambda text: repr(text)[1:-1],
    "bytes": lambda text: repr(text.encode())[2:-1],
    "json": lambda text: json.dumps(text)[1:-1],
    "json twice": lambda text: json.dumps(json.dumps(text)[1:-1])[1:-1],
    "url": lambda text: quote(text, safe=""),
    "url twice": lambda text: quote(quote(text)),
    "form": quote_plus,
    "html": html.escape,
    "repr in html": lambda text: html.escape(repr(text)[1:-1]),
}


@pytest.mark.parametrize("escape", ESCAPES)
def test_every_spelling_is_masked(escape):
    chance = random.Random(0)
    for _ in range(50):
        secret = "x" + "".join(chance.choices("ab1 &<>'\"\\/%+@é\n😀_", k=12)) + "y"
        assert Redactor([secret]).text(f"({ESCAPES[escape](secret)})") == f"({MASK})", secret


def test_highlighting_in_a_secret_stays_and_the_secret_goes():
    redactor = Redactor([SECRET])
    coloured = "k=\x1b[33mhunter\x1b[39m\x1b[1m2-hunter2\x1b[0m!"
    assert redactor.text(coloured) == f"k=\x1b[33m{MASK}\x1b[39m\x1b[1m\x1b[0m!"
    tagged = '<span class="n">hunter2</span><span>-hunter2</span>'
    assert redactor.text(tagged) == f'<span class="n">{MASK}</span><span></span>'


def test_a_secret_written_in_pieces_is_masked_wherever_it_is_cut():
    text = f"a {SECRET[:4]}\x1b[1m{SECRET[4:]} b {SECRET}"
    for cut in range(len(text) + 1):
        pieces = [("stdout", text[:cut]), ("stderr", "between"), ("stdout", text[cut:])]
        outputs = [{"output_type": "stream", "name": n, "text": t} for n, t in pieces]
        first, between, last = (each["text"] for each in Redactor([SECRET]).outputs(outputs))
        assert (first + last, between) == (f"a {MASK}\x1b[1m b {MASK}", "between")


def test_secrets_that_overlap_or_are_cut_short_are_masked():
    redactor = Redactor(["abcdef12", "ef123456", "sk-0123456789abcdefghij"])
    assert redactor.text("abcdef123456") == MASK
    assert redactor.text("0  sk-0123456789abcd...") == f"0  {MASK}..."
    assert redactor.text("sk-0123456789-other") == "sk-0123456789-other"


def test_a_secret_that_is_a_word_spoils_neither_code_nor_the_shape_of_an_output():
    redactor = Redactor(["stream", "stdout", SECRET])
    assert redactor.code(f"stream = '{SECRET}'") == f"stream = '{MASK}'"
    output = {"output_type": "stream", "name": "stdout", "text": "stream"}
    assert redactor.outputs([output]) == [output | {"text": MASK}]


def test_a_secret_is_found_across_the_pieces_of_a_file():
    content = bytes(2**20 - 3) + SECRET.encode()
    assert Redactor([SECRET]).is_in_file(io.BytesIO(content))
    assert not Redactor([SECRET]).is_in_file(io.BytesIO(content[:-1]))


def test_which_values_of_variables_are_secret(tmp_path):
    env = {
        "DB_PASS": "first-value",
        "DATABASE_URL": "mysql://me:second%40value@db/x",
        "DEV_URL": "postgresql://postgres:postgres@db/x",
        "SSH_KEY_PATH": str(tmp_path),
        "PWD": "/no/such/folder",
        "STAGE": "production",
    }
    text = "first-value second@value postgres:postgres@ postgres production /no/such/folder"
    masked = Redactor(secrets_in_variables(env)).text(f"{text} {tmp_path}")
    assert masked == f"{MASK} {MASK} {MASK}@ postgres production /no/such/folder {tmp_path}"
