"""Prompt cells, through both SDKs, against a loopback server."""

import json
import threading

import pytest

from strata.ai.chat import Chat, Message, ModelError, ToolCall, ToolSpec
from strata.ai.client import converse
from strata.ai.endpoints import ModelSettings, choose_endpoint
from tests.support.api import until
from tests.support.folders import contents
from tests.support.models import Fails, Says

BOTH = pytest.mark.parametrize("model", ["gpt-5.4", "claude-sonnet-4-6"])
SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 3}},
    "required": ["n"],
}


@BOTH
async def test_a_reply_streams_and_becomes_a_variable(served, models, model):
    ask = f"# @name poem\n# @model {model}\n# @system Be brief.\n# @max_tokens 50\n"
    ask += "# Task\nOn {{ x }}."
    nb = await served({"x": "x = 'tea'", "ask": ask, "show": "print(poem)"}, ask="prompt")
    models.script = [Says("Green and hot.")]
    ws = await nb.connect()
    assert (await nb.run("show"))["stdout"] == "Green and hot.\n"
    output = await ws.expect("cell_output", cell_id="ask")
    assert (output["execution_method"], output["display"]["markdown_text"]) == (
        "llm",
        "Green and hot.",
    )
    assert [each["text"] for each in ws.seen("cell_output_delta")] == ["Gree", "n an", "d ho", "t."]
    (asked,) = models.asked
    assert asked.prompt == "# Task\nOn tea."
    assert (asked.body["model"], asked.body["temperature"]) == (model, 0)
    if model.startswith("gpt"):
        assert asked.headers["authorization"] == "Bearer dummy-openai-key"
        assert asked.body["messages"][0] == {"role": "system", "content": "Be brief."}
        assert asked.body["max_completion_tokens"] == 50
    else:
        assert asked.headers["authorization"] == "Bearer dummy-anthropic-key"
        assert (asked.body["system"], asked.body["max_tokens"]) == ("Be brief.", 50)
    assert not any(b"dummy-" in content for content in contents(nb.path).values())


async def test_a_reply_is_cached_by_rendered_text_and_settings(study, models):
    cells = {"x": "x = {'a': 1, 'b': 2}", "ask": "Say {{ x['a'] }}", "show": "print(result)"}
    nb = await study(cells, ask="prompt")
    assert await nb.printed("show") == "reply 1"
    await nb.reopen()
    nb.replace("x", "2", "3")
    assert (await nb.printed("show"), nb.ran) == ("reply 1", ["x", "ask"])
    nb.replace("x", "1", "5")
    assert await nb.printed("show") == "reply 2"
    await nb.run("ask", "rerun")
    assert await nb.printed("show") == "reply 3"
    nb.replace("ask", "Say", "# @temperature 1\nSay")
    assert await nb.printed("show") == "reply 4"
    await nb.session.configuration.set_ai_model("gemini-pro")
    assert await nb.printed("show") == "reply 5"
    assert models.asked[-1].headers["authorization"] == "Bearer dummy-gemini-key"
    nb.replace("ask", "# @temp", "# @nocache\n# @temp")
    await nb.run("ask")
    assert await nb.printed("show") == "reply 6"


async def test_slots_render_frames_json_and_long_text(study, models):
    seed = (
        "import pandas as pd\ndf = pd.DataFrame({'a|b': range(25)})\n"
        "info = {'é': [df['a|b'].sum(), None]}\nlong = '{{ df }}' + 'x' * 9000"
    )
    ask = (
        "{{ df }}\n~{{df.describe()}}\n~{{ df.tail(1) }}\n~{{ df.shape }}\n~{{ info }}\n~{{ long }}"
    )
    nb = await study({"seed": seed, "ask": ask}, ask="prompt")
    await nb.printed("ask")
    frame, described, tail, shape, info, long = models.asked[0].prompt.split("\n~")
    assert frame.startswith("| a\\|b |\n| --- |\n| 0 |\n")
    assert frame.endswith("| 19 |\n[... 5 more rows ...]")
    assert "| mean | 12.0 |" in described
    assert (tail[-6:], shape, info) == ("| 24 |", "(25, 1)", '{"é": [300, null]}')
    assert long == "{{ df }}" + "x" * 7992 + "\n[... cut at 8,000 characters ...]"


async def test_a_reply_that_names_a_file_stays_text(study, models):
    nb = await study({"ask": "Which file?"}, ask="prompt")
    models.script = [Says("notebook.toml")]
    assert (await nb.run("ask")).displays[0]["data"]["text/markdown"] == "notebook.toml"


async def test_a_prompt_that_cannot_be_filled_asks_no_model(study, models):
    nb = await study({"x": "x = 1", "ask": ""}, ask="prompt")
    for source, advice in [
        ("Hi\n{{ print(x) }}", "Line 2: {{ print(x) }} cannot be filled"),
        ("{{ x.__class__ }}", "cannot be filled"),
        ("{{ x.head(x.real) }}", "cannot be filled"),
        ("{{ y }}", "no cell above defines y"),
        ("{{ x.size }}", "AttributeError"),
        ("# @output_schema {broken\nHi", "@output_schema takes a JSON object"),
        ('# @output_schema {"type": "thing"}\nHi', "@output_schema cannot be used: $.type"),
    ]:
        nb.edit("ask", source)
        assert advice in await nb.error("ask")
    assert models.asked == []


@BOTH
async def test_faults_against_the_schema_are_fed_back(study, models, model):
    ask = f"# @model {model}\n# @output_schema {json.dumps(SCHEMA)}\nCount."
    nb = await study({"ask": ask, "show": "print(result['n'] + 1)"}, ask="prompt")
    models.script = [Says("three"), Says('{"n": 2}'), Says('```json\n{"n": 3}\n```')]
    assert await nb.printed("show") == "4"
    assert [frame.attempt for frame in nb.frames if frame.kind == "retry"] == [2, 3]
    assert "$.n: 2 is less than the minimum of 3" in models.asked[2].prompt
    body = models.asked[0].body
    if model.startswith("gpt"):
        assert body["response_format"]["json_schema"]["schema"] == SCHEMA
    else:
        assert body["output_config"]["format"]["schema"]["required"] == ["n"]
    nb.replace("ask", "Count.", "# @validate_retries 1\nCount again.")
    models.script = [Says("{}")]
    assert "not valid after 1 attempt: $: 'n' is a required property" in await nb.error("ask")


async def test_a_schema_fetches_nothing(study, models):
    schema = json.dumps({"$ref": f"{models.url}/schema"})
    nb = await study({"ask": f"# @output_schema {schema}\nHi"}, ask="prompt")
    models.script = [Says("{}")]
    assert "Unresolvable" in await nb.error("ask")


@BOTH
async def test_bad_replies_are_errors_and_are_not_cached(study, models, model):
    nb = await study({"ask": f"# @model {model}\nHi", "show": "print(result)"}, ask="prompt")
    for script, advice in [
        ([Says("Half a", "length")], "Raise `# @max_tokens`, now 4096"),
        ([Says("No.", "content_filter")], "refused"),
        ([Says("Half a", None)], "its stream ended early"),
        ([Says("Half a", "error")], "broke off: Overloaded"),
        ([Says("")], "empty"),
        ([Fails(401, "Incorrect key dummy-***-key")], "did not accept the key. Check "),
        ([Fails(404, "The model does not exist")], f"has no model {model}"),
        ([Fails(400, "dummy-openai-key dummy-anthropic-key")], "***"),
        ([Fails(429, "Slow down")] * 3, "answered 429: Slow down"),
        ([Fails(307, "Moved", {"Location": f"{models.url}/elsewhere"})], "answered 307"),
    ]:
        models.script, models.asked = list(script), []
        assert advice in await nb.error("ask")
        assert len(models.asked) == len(script)
    models.script = [Fails(529, "Overloaded"), Says("Hello")]
    assert await nb.printed("show") == "Hello"


async def test_anthropics_own_endings(study, models):
    ask = f"# @model claude-sonnet-4-6\n# @output_schema {json.dumps(SCHEMA)}\nCount."
    nb = await study({"ask": ask, "show": "print(result)"}, ask="prompt")
    models.script = [Says("No.", "content_filter", why="It asks for malware.")]
    assert "refused to answer (It asks for malware.)" in await nb.error("ask")
    models.script = [Says("{", "model_context_window_exceeded")]
    assert "context. Shorten the prompt" in await nb.error("ask")
    models.script = [Says('{"n": 4}', "schema_enforcement_failed"), Says('{"n": 5}')]
    assert await nb.printed("show") == "{'n': 5}"
    assert models.asked[-1].body == models.asked[-2].body


@BOTH
@pytest.mark.parametrize("wait", ["90", "Fri, 01 Jan 2100 00:00:00 GMT"])
async def test_a_wait_longer_than_the_timeout_is_reported_at_once(models, model, wait):
    endpoint = choose_endpoint(ModelSettings(), models.variables, {}, {}, model)
    models.script = [Fails(429, "Slow down", {"Retry-After": wait})]
    with pytest.raises(ModelError, match=r"429: Slow down\. Try again in [\d,]+ s"):
        await converse(endpoint, Chat([Message("user", "Hi")], 99), lambda text: None)


async def test_a_reasoning_model_behind_a_proxy_gets_the_limit_by_its_newer_name(models):
    endpoint = choose_endpoint(ModelSettings(), models.variables, {}, {}, "o3")
    await converse(endpoint, Chat([Message("user", "Hi")], 99), lambda text: None)
    assert models.asked[0].body["max_completion_tokens"] == 99


async def test_thinking_goes_back_with_its_call_for_the_rest_of_the_turn(models):
    endpoint = choose_endpoint(ModelSettings(), models.variables, {}, {}, "claude-x")
    messages = [Message("user", "Run it.")]
    chat = Chat(messages, 99, tools=[ToolSpec("run", "Runs a cell.", SCHEMA)])
    models.script = [Says("On it.", "tool_calls", ("run", '{"n": 3}'), thought="Which one?")]
    reply = await converse(endpoint, chat, lambda text: None)
    messages.append(Message("assistant", reply.text, reply.calls))
    for more in (Message("tool", "9", answers="call_1"), Message("user", "Thanks.")):
        messages.append(more)
        await converse(endpoint, chat, lambda text: None)
    during, after = (each.body["messages"][1]["content"] for each in models.asked[1:])
    assert during == [{"type": "thinking", "thinking": "Which one?", "signature": "signed"}, *after]
    assert [block["type"] for block in after] == ["text", "tool_use"]


async def test_defaults_that_a_provider_rejects_are_dropped_but_choices_are_not(study, models):
    nb = await study({"ask": "# @model gpt-5.4\n# @output json\nHi"}, ask="prompt")
    rejected = Fails(400, "Unsupported value: 'temperature' does not support 0 with this model.")
    models.script = [rejected, Fails(400, "'response_format' is not supported"), Says("[1]")]
    await nb.printed("ask")
    assert not {"temperature", "response_format"} & models.asked[-1].body.keys()
    assert [frame.kind for frame in nb.frames] == ["notice", "notice", "delta"]
    nb.replace("ask", "Hi", "# @temperature 0.5\nHi")
    models.script = [rejected]
    assert "rejected the request: Unsupported value" in await nb.error("ask")


async def test_cancel_and_timeout_stop_a_stream(study, models):
    nb = await study({"ask": "Hi"}, ask="prompt")
    models.script = [Says("A long story", hold=(hold := threading.Event()))] * 2
    run = nb.session.runs.start_cell("ask")
    await until(lambda: nb.frames)
    await nb.session.runs.cancel()
    assert run.task.result()["ask"].outcome == "cancelled"
    nb.edit("ask", "# @timeout 0.3\nHi there")
    assert "timed out" in await nb.error("ask")
    hold.set()
    models.script = [Says("Short")]
    nb.edit("ask", "Hi")
    assert (await nb.run("ask")).displays[0]["data"]["text/markdown"] == "Short"


async def test_without_a_key_the_error_names_it_and_a_typed_one_works(study, models, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    nb = await study({"ask": "# @model gpt-5.4\nHi"}, ask="prompt")
    assert "Set OPENAI_API_KEY" in await nb.error("ask")
    await nb.session.configuration.set_env({"OPENAI_API_KEY": "dummy-typed-key"})
    await nb.printed("ask")
    assert models.asked[0].headers["authorization"] == "Bearer dummy-typed-key"
    assert not any(b"dummy-" in content for content in contents(nb.path).values())


@pytest.mark.parametrize("top", ['[ai]\nbase_url = "{}"', '[env]\nSTRATA_AI_BASE_URL = "{}"'])
async def test_a_host_that_a_notebook_names_gets_no_key(study, models, monkeypatch, top):
    monkeypatch.setenv("STRATA_AI_API_KEY", "dummy-operator-key")
    monkeypatch.setenv("OPENAI_ORG_ID", "dummy-organisation")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: dummy-gateway-key")
    cells = {
        "ask": "# @model gpt-5.4\nHi",
        "peek": "import os\nprint('STRATA_AI_API_KEY' in os.environ)",
    }
    nb = await study(cells, top.format(f"{models.url}/local") + "\n", ask="prompt")
    await nb.printed("ask")
    assert models.asked[0].path == "/local/chat/completions"
    assert "dummy" not in str(models.asked[0].headers)
    assert await nb.printed("peek") == "False"


OPERATOR = ModelSettings("operator-key", "http://127.0.0.1:1/v1", "local-model")
KEYS = {"OPENAI_API_KEY": "openai-key", "ANTHROPIC_API_KEY": "anthropic-key"}


@pytest.mark.parametrize(
    ("operator", "variables", "table", "expected"),
    [
        (ModelSettings(), KEYS, {}, ("api.anthropic.com", "claude-sonnet-4-6", "anthropic-key")),
        (ModelSettings(), KEYS, {"model": "o3"}, ("api.openai.com", "o3", "openai-key")),
        (ModelSettings("k"), {}, {"model": "claude-x"}, ("api.anthropic.com", "claude-x", "k")),
        (OPERATOR, KEYS, {}, ("127.0.0.1:1", "local-model", "operator-key")),
        (OPERATOR, KEYS, {"base_url": "http://127.0.0.1:2"}, ("127.0.0.1:2", "local-model", "")),
        (
            OPERATOR,
            KEYS,
            {"base_url": "https://api.openai.com/v1/", "model": "o3"},
            ("api.openai.com", "o3", "openai-key"),
        ),
        (
            ModelSettings(),
            KEYS | {"OPENAI_BASE_URL": "http://127.0.0.1:2"},
            {"model": "o3"},
            ("api.openai.com", "o3", "openai-key"),
        ),
    ],
)
def test_which_host_model_and_key_are_chosen(operator, variables, table, expected):
    endpoint = choose_endpoint(operator, {}, variables, table)
    assert (endpoint.host, endpoint.model, endpoint.key) == expected


@pytest.mark.parametrize(
    ("table", "advice"),
    [
        ({"base_url": "http://127.0.0.1:2"}, "calls only the providers"),
        ({"timeout_seconds": "soon"}, "a number above 0"),
    ],
)
def test_bad_settings_are_refused(table, advice):
    with pytest.raises(ModelError, match=advice):
        choose_endpoint(OPERATOR, {}, {}, table, confined=True)


@BOTH
async def test_tool_calls_go_both_ways(models, model):
    endpoint = choose_endpoint(ModelSettings(), models.variables, {}, {}, model)
    tools, asked = [ToolSpec("run", "Runs a cell.", SCHEMA)], Message("user", "Run it.")
    models.script = [Says("On it.", "tool_calls", ("run", '{"n": 3}'))]
    reply = await converse(endpoint, Chat([asked], 99, tools=tools), lambda text: None)
    assert (reply.ending, reply.calls) == ("tools", [ToolCall("call_1", "run", '{"n": 3}')])
    more = [Message("assistant", reply.text, reply.calls), Message("tool", "9", answers="call_1")]
    await converse(endpoint, Chat([asked, *more], 99, tools=tools), lambda text: None)
    assert [json.dumps(each).count("call_1") for each in models.asked[1].body["messages"]] == [
        0,
        1,
        1,
    ]
