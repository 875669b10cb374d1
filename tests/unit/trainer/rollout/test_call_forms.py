"""Tool calls in each model's own form, under small chat templates. The engines are a scripted stand-in."""

import copy
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.experience import Prompt
from nrl_trainer.rollout.workflows.call_forms import GLM, HARMONY, QWEN_XML
from nrl_trainer.rollout.workflows.request_queue import ChatRequest
from nrl_trainer.rollout.workflows.template import TurnTokenizer
from nrl_trainer.rollout.workflows.tool_calls import CallParser, ToolCall
from nrl_trainer.rollout.workflows.tool_support import find_tool_support
from nrl_trainer.rollout.workflows.tools import Toolbox
from nrl_trainer.rollout.workflows.transcript import Transcript
from nrl_trainer.samples import Completion
from tests.support.common import spec
from tests.support.trainer.call_templates import CALL_TEMPLATES, QWEN_XML_CALLS, turns_with
from tests.support.trainer.rows import byte_tokenizer, user
from tests.support.trainer.workflow_bench import WorkflowBench, add, call

each_form = pytest.mark.parametrize("form", CALL_TEMPLATES.values(), ids=CALL_TEMPLATES)
XML = CALL_TEMPLATES["qwen xml"]
HARMONY_TEMPLATE = CALL_TEMPLATES["harmony"]
GEMMA = CALL_TEMPLATES["gemma"]


def save(text: str, code: str, size: int | None, ratio: float, force: bool, tags: list[str], limits: dict[str, int]):
    """Saves.

    Args:
        text: Any.
        code: Digits.
        size: Optional.
        ratio: A number.
        force: A flag.
        tags: A list.
        limits: An object.
    """


def with_a_tool(episode):
    episode.chat(tools=[add])


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def chat_of(form):
    return ChatRenderer(spec().data, form.tokenizer)


def first_turn(form, messages, tools):
    return TurnTokenizer(chat_of(form), None, "model").first_turn(messages, Toolbox(tools).schemas)


def transcript_of(form):
    return Transcript(TurnTokenizer(chat_of(form), None, "model"), Prompt("", "a", [], {}), [user("a")])


def response_to(form, text, tools):
    """Returns the response that a workflow gets if the model writes this text."""
    return record(transcript_of(form), form, text, tools)


def record(transcript, form, text, tools):
    turn = transcript.prepare(ChatRequest([user("a")], Toolbox(tools).schemas))
    tokens = form.tokenizer.encode(text)
    return transcript.record(turn, Completion(tokens, [0.0] * len(tokens), False, 0, 1.0))


def written(form, *calls):
    """Returns the completion that the template writes for some calls."""
    chat = chat_of(form)
    message = {"role": "assistant", "content": "", "tool_calls": [call.as_dict() for call in calls]}
    return chat.render([user("a"), message], generate=False).removeprefix(chat.render([user("a")], generate=True))


@each_form
def test_an_episode_with_calls_has_the_tokens_of_the_template(form):
    calling = form.call + form.after_call
    bench = WorkflowBench(with_a_tool, [calling, calling, form.answer("three")], form.tokenizer)
    episode = bench.episode()
    assert results(episode) == ["3", "3"]
    assert episode.text == "three"
    (sample,) = episode.samples
    history = [user("question 0"), *episode.messages[:-1]]
    assert bench.engines.requests[-1].prompt == first_turn(form, history, [add])
    assert '"description": "Adds."' in form.tokenizer.decode(sample.prompt)
    mask = sample.completion.loss_mask
    learned = [token for token, is_learned in zip(sample.completion.tokens, mask, strict=True) if is_learned]
    assert form.tokenizer.decode(learned) == 2 * calling + form.answer("three")


@each_form
def test_arguments_keep_their_types_and_their_white_space(form):
    arguments = {"text": '    if a < "é":\n\n', "code": "007", "size": None, "ratio": 1.5, "force": False}
    arguments |= {"tags": ["1", "b"], "limits": {"low": 1}}
    response = response_to(form, written(form, ToolCall("save", arguments, id="abcDEF123")), [save])
    (read,) = response.tool_calls
    assert read.name == "save"
    assert repr(read.arguments) == repr(arguments)
    assert response.content == ""


@pytest.mark.parametrize("name", [name for name in CALL_TEMPLATES if name not in ("llama", "harmony")])
def test_several_calls_follow_some_text(name):
    form = CALL_TEMPLATES[name]
    calls = [ToolCall("add", {"a": 1, "b": 2}, id="abcDEF123"), ToolCall("now", id="abcDEF456")]
    response = response_to(form, "Let me see.\n" + written(form, *calls), [add])
    assert response.content == "Let me see."
    assert [replace(call, id="") for call in response.tool_calls] == [replace(call, id="") for call in calls]


@each_form
def test_a_malformed_call_is_answered_with_the_models_own_form_and_the_episode_goes_on(form):
    # It breaks the end of the last argument.
    malformed = re.sub(r"\b2\b(\n?</[^>]+>)?", "2 2", form.call)
    script = [malformed + form.after_call, form.call + form.after_call, form.answer("three")]
    bench = WorkflowBench(with_a_tool, script, form.tokenizer)
    episode = bench.episode()
    error, result = results(episode)
    assert result == "3"
    (sample,) = episode.samples
    assert error in form.tokenizer.decode(sample.completion.tokens)
    assert episode.messages[0] == {"role": "assistant", "content": malformed.strip()}

    example = re.split("; write |must be ", error)[1]
    if form is CALL_TEMPLATES["hermes"]:
        assert example == '{"name": <the name of the tool>, "arguments": <an object>}'
    else:
        assert example in written(form, ToolCall("NAME", {"ARGUMENT": "VALUE"}, id="call00000"))
        assert response_to(form, example, [add]).tool_calls[0].arguments == {"ARGUMENT": "VALUE"}


@pytest.mark.parametrize("name", [name for name, form in CALL_TEMPLATES.items() if form.closing])
def test_a_stop_string_may_take_a_closing_mark(name):
    form = CALL_TEMPLATES[name]

    def solve(episode):
        episode.chat(tools=[add], stop=form.closing)

    script = [form.call + form.after_call, form.answer("three")]
    stopped = WorkflowBench(solve, script, form.tokenizer)
    whole = WorkflowBench(with_a_tool, script, form.tokenizer)
    assert results(stopped.episode()) == results(whole.episode()) == ["3"]
    assert stopped.engines.requests[-1].prompt == whole.engines.requests[-1].prompt


@pytest.mark.parametrize("name", [name for name in CALL_TEMPLATES if name != "harmony"])
def test_a_call_within_thinking_does_not_count(name):
    form = CALL_TEMPLATES[name]
    opening, closing = {"gemma": ("<|channel>thought\n", "<channel|>"), "mistral": ("[THINK]", "[/THINK]")}.get(
        name, ("<think>", "</think>")
    )
    assert response_to(form, f"{opening}{form.call}", [add]).tool_calls == ()
    assert response_to(form, f"{opening}{form.call}{closing}No.", [add]).tool_calls == ()
    (read,) = response_to(form, f"{opening}{form.call[:20]}{closing}{form.call}", [add]).tool_calls
    assert read.arguments == {"a": 1, "b": 2}


def test_thinking_that_the_template_opened_must_close_before_a_call():
    form = replace(XML, template=turns_with(QWEN_XML_CALLS, opening="<think>\n"))
    assert response_to(form, form.call, [add]).tool_calls == ()
    assert len(response_to(form, f"Hm.</think>{form.call}", [add]).tool_calls) == 1
    thinking_gemma = replace(GEMMA, template="{% set thinks = true %}" + GEMMA.template)
    assert response_to(thinking_gemma, GEMMA.call, [add]).tool_calls == ()
    assert response_to(thinking_gemma, f"Hm.<channel|>{GEMMA.call}", [add]).content == "Hm.</think>"


def test_a_thinking_mark_in_an_argument_is_text():
    content, calls = CallParser().parse("<think>Hm.</think>" + call("f", text="</think><think>"), [])
    assert content == "<think>Hm.</think>"
    assert calls == [ToolCall("f", {"text": "</think><think>"})]


@pytest.mark.parametrize(
    ("form", "thought"),
    [
        (HARMONY_TEMPLATE, "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"),
        (GEMMA, "<|channel>thought\nHm.<channel|>"),
    ],
    ids=["harmony", "gemma"],
)
def test_a_channel_of_thought_is_given_in_tags_and_goes_back_into_its_channel(form, thought):
    script = [thought + form.call + form.after_call, thought + form.answer("three")]
    bench = WorkflowBench(with_a_tool, script, form.tokenizer)
    episode = bench.episode()
    assert episode.text == "<think>Hm.</think>three"
    assert bench.engines.requests[-1].prompt == first_turn(form, [user("question 0"), *episode.messages[:-1]], [add])
    assert response_to(form, script[1], []).content == "<think>Hm.</think>three"


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.add <|constrain|>json",
        "<|channel|>analysis to=functions.add code",
        "<|channel|>commentary to=functions.add",
        " to=functions.add",
    ],
)
def test_gpt_oss_may_name_the_recipient_anywhere_in_the_header(header):
    thought = "<|channel|>analysis<|message|>Send to=functions.sub<|end|><|start|>assistant"
    response = response_to(HARMONY_TEMPLATE, thought + header + '<|message|>{"a": 1}<|call|>', [add])
    assert response.content == "<think>Send to=functions.sub</think>"
    assert response.tool_calls == (ToolCall("add", {"a": 1}, id="call_0_0"),)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (QWEN_XML, call("add", a=1)),
        (QWEN_XML, "<tool_call><function=add><parameter=a>1<parameter=b>2</parameter></function></tool_call>"),
        (QWEN_XML, "<tool_call><function=add>a=1</function></tool_call>"),
        (GLM, "<tool_call>add(a=1)</tool_call>"),
        (GLM, "<tool_call>add<arg_key>a</arg_key></tool_call>"),
        (HARMONY, "<|channel|>commentary to=functions.add {}"),
    ],
)
def test_a_call_that_would_lose_an_argument_is_malformed(form, text):
    content, (read,) = CallParser(form, "this").parse(text, [])
    assert content == text
    assert read.error == "the call must be this"


def test_a_truncated_call_in_tags_is_not_run_with_the_arguments_so_far():
    text = "<tool_call>\n<function=remove>\n<parameter=folder>\na\n</parameter>\n"
    _, (read,) = CallParser(QWEN_XML, "this").parse(text, [], truncated=True)
    assert read.error == "the call is not finished; write this"


def test_qwen_may_leave_out_the_first_tag():
    response = response_to(XML, XML.call.removeprefix("<tool_call>\n"), [add])
    assert response.tool_calls == (ToolCall("add", {"a": 1, "b": 2}, id="call_0_0"),)


def test_a_parameter_has_the_type_that_its_schema_refers_to():
    point = {"$ref": "#/$defs/Point"}
    properties = {"a": point, "b": {"anyOf": [point, {"type": "null"}]}}
    parameters = {"properties": properties, "$defs": {"Point": {"type": "object"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    arguments = {"a": {"x": 1}, "b": {"x": 2}}
    text = written(XML, ToolCall("f", arguments)).removesuffix(XML.after_call)
    assert CallParser(QWEN_XML).parse(text, tools) == ("", [ToolCall("f", arguments)])


def test_json_may_have_a_line_break_within_a_string():
    text = '<tool_call>{"name": "f", "arguments": {"code": "a\nb"}}</tool_call>'
    assert CallParser().parse(text, []) == ("", [ToolCall("f", {"code": "a\nb"})])


@each_form
def test_no_completion_breaks_a_parser(form):
    parser = find_tool_support(chat_of(form), "model").parser
    tools = Toolbox([add]).schemas
    pieces = re.findall(r"<[^<>]+>|\[\w+\]|\w+|.", form.call, flags=re.DOTALL)

    @settings(max_examples=15)
    @given(st.integers(0, len(pieces)), st.integers(0, 4), st.sampled_from([*pieces, '"\\ud800"', "\x01", "[" * 2000]))
    def check(position, num_removed, inserted):
        text = "".join([*pieces[:position], inserted, *pieces[position + num_removed :]])
        for read in parser.parse(text, tools)[1]:
            assert read.error or isinstance(read.arguments, dict)
            assert f"{read.name}{read.error}".encode()

    check()


def test_a_special_token_in_an_earlier_calls_argument_stays_text():
    message = {"role": "assistant", "content": "", "tool_calls": [ToolCall("add", {"a": "<|close|>"}).as_dict()]}
    tokens = first_turn(XML, [user("a"), message, user("b")], [add])
    assert tokens.count(XML.tokenizer.convert_tokens_to_ids("<|close|>")) == 3


def test_an_empty_completion_does_not_end_an_episode_whose_template_refuses_one():
    def solve(episode):
        for text in "abc":
            episode.chat(text)

    bench = WorkflowBench(solve, "</s>", CALL_TEMPLATES["mistral"].tokenizer)
    (sample,) = bench.episode().samples
    assert bench.marked(sample) == "[</s>][INST]b[/INST][</s>][INST]c[/INST][</s>]"


def test_a_client_may_send_a_result_with_an_id_of_its_own_and_no_name():
    form = HARMONY_TEMPLATE
    transcript = transcript_of(form)
    record(transcript, form, form.call + form.after_call, [add])
    calls = [ToolCall("add", {"a": 1, "b": 2}, id="other").as_dict()]
    result = {"role": "tool", "tool_call_id": "other", "content": "3"}
    messages = [user("a"), {"role": "assistant", "content": "", "tool_calls": calls}, result]
    turn = transcript.prepare(ChatRequest(messages, Toolbox([add]).schemas))
    assert turn.parent.number == 0
    assert form.tokenizer.decode(turn.tokens).endswith(
        "<|call|><|start|>functions.add<|message|>3<|end|><|start|>assistant"
    )


NEW_FORM = turns_with(
    "{% for c in m.tool_calls or [] %}<|run|>{{ c.function.name }} {{ c.function.arguments | tojson }}<|ran|>"
    "{% endfor %}"
)
NEW_MARKS = ("<|open|>", "<|close|>", "<|run|>", "<|ran|>")


def test_a_checkpoints_response_template_reads_a_form_that_nrl_does_not_know(caplog):
    tokenizer = copy.copy(byte_tokenizer(NEW_FORM, NEW_MARKS))
    transform = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    calls = {"open_pattern": r"<\|run\|>(?P<name>\w+)", "close": "<|ran|>", "content": "json", "transform": transform}
    tokenizer.response_template = {"start_anchor": "assistant: ", "fields": {"tool_calls": calls, "content": {}}}
    script = ['<|run|>add {"a": 1, "b": 2}<|ran|><|run|>add {<|ran|><|close|>', "three<|close|>"]
    error = 'Error: ValueError: the call must be <|run|>NAME {"ARGUMENT": "VALUE"}<|ran|>'
    assert results(WorkflowBench(with_a_tool, script, tokenizer).episode()) == ["3", error]
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        (NEW_FORM, "writes calls in a form that nrl cannot read"),
        (XML.template.replace("value | tojson", "value"), "writes calls in a form that nrl cannot read"),
        (turns_with(""), "writes no calls"),
        (XML.template.replace("{% elif m.role == 'tool' %}", "{% elif m.role == 'tool' %}{% elif 0 %}"), "drops the"),
        ("{% if tools %}{{ raise_exception('no') }}{% endif %}" + XML.template, "refuses tools"),
    ],
    ids=["unknown marks", "lists in Python's spelling", "no calls", "no results", "an exception"],
)
def test_a_template_that_no_parser_reads_gets_one_warning_and_tools_still_work(template, problem, caplog):
    script = [call("add", a=1, b=2) + "<|close|>", "three<|close|>"]
    assert results(WorkflowBench(with_a_tool, script, byte_tokenizer(template, NEW_MARKS)).episode()) == ["3"]
    (warning,) = (record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    assert f"The chat template of org/model {problem}" in warning
