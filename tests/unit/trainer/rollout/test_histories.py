"""Histories that a client sends again. What keeps the meaning keeps the sample, and nothing else does."""

import copy
import json
import random
from itertools import compress

import pytest

from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.experience import Prompt
from nrl_trainer.rollout.workflows import history
from nrl_trainer.rollout.workflows.history_tools import same_arguments
from nrl_trainer.rollout.workflows.request_queue import ChatRequest
from nrl_trainer.rollout.workflows.template import TurnTokenizer
from nrl_trainer.rollout.workflows.transcript import Transcript
from nrl_trainer.samples import Completion
from tests.support.common import spec
from tests.support.trainer.workflow_bench import END, call, tokenizer_of

PROPERTIES = {
    "path": {"type": "string"},
    "line": {"type": "integer"},
    "force": {"type": "boolean", "default": False},
    "note": {"type": "string"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["path", "line"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("edit", "view")]


def user(text):
    return {"role": "user", "content": text}


class Client:
    def __init__(self, match_by_meaning=True, max_length=None):
        self.tokenizer = tokenizer_of("qwen3")
        turn_tokenizer = TurnTokenizer(ChatRenderer(spec().data, self.tokenizer), None, "model", max_length)
        self.transcript = Transcript(turn_tokenizer, Prompt("", "q", [1], {}), [user("q")])
        self.match_by_meaning = match_by_meaning
        self.prompts = []

    def ask(self, messages, text, tools=TOOLS, stop=()):
        """Returns the messages with the model's turn, and with the results of its calls or else a user's message."""
        turn = self.transcript.prepare(ChatRequest(messages, tools, stop=stop, match_by_meaning=self.match_by_meaning))
        self.prompts.append(self.tokenizer.decode(turn.tokens))
        tokens = self.tokenizer.encode(text)
        response = self.transcript.record(turn, Completion(tokens, [-1.0] * len(tokens)))
        results = [
            {"role": "tool", "tool_call_id": made.id, "content": f"result of {made.id}"} for made in response.tool_calls
        ]
        return [*messages, response.message(), *(results or [user("go on now")])]

    def learned(self):
        samples = self.transcript.episode(None, {}, truncated=False).samples
        completions = [sample.completion for sample in samples]
        return [self.tokenizer.decode(list(compress(one.tokens, one.loss_mask))) for one in completions]


def random_completion(rng, num_calls):
    thought = rng.choice(["", f"<think>\nabout {rng.random()}\n</think>\n\n"])
    text = rng.choice(["", " one two\n", "first\n\nsecond part"])
    calls = [call(rng.choice(["edit", "view"]), path="a b", line=rng.randrange(9)) for _ in range(num_calls)]
    return thought + text + "".join(calls) + END


def of_role(messages, *roles):
    return [message for message in messages if message["role"] in roles]


def calls_in(messages):
    return [made for message in messages for made in message.get("tool_calls", ())]


def drop_or_move_thoughts(messages, rng):
    for message in of_role(messages, "assistant"):
        thought, _, message["content"] = message["content"].rpartition("</think>")
        if rng.random() < 0.5:
            message["reasoning_content"] = thought.removeprefix("<think>")
    return messages


def change_ids(messages, rng):
    salt = rng.random()
    for made in calls_in(messages):
        made["id"] += str(salt)
    for message in of_role(messages, "tool"):
        message["tool_call_id"] += str(salt)
    return messages


def rewrite_arguments(messages, rng):
    for made in calls_in(messages):
        arguments = dict(reversed(made["function"]["arguments"].items()))
        arguments["line"] = rng.choice([str, float, int])(arguments["line"])
        made["function"]["arguments"] = arguments | rng.choice([{}, {"force": False}, {"note": None}])
    return messages


def trim_and_mark(messages, rng):
    return [message | {"content": message["content"].strip(), "cache_control": rng.random()} for message in messages]


def split_texts(messages, rng):
    split = []
    for message in messages:
        if message["role"] in ("system", "user"):
            cut = rng.randrange(len(message["content"]))
            split += [message | {"content": part} for part in (message["content"][:cut], message["content"][cut:])]
        else:
            split.append(message)
    return split


def reorder_results(messages, rng):
    for index in range(len(messages) - 1):
        if messages[index]["role"] == messages[index + 1]["role"] == "tool" and rng.random() < 0.5:
            messages[index], messages[index + 1] = messages[index + 1], messages[index]
    return messages


def split_turns(messages, rng):
    """Gives each call a message of its own, and may put its result right after it."""
    results = {message["tool_call_id"]: message for message in of_role(messages, "tool")}
    interleaves = rng.random() < 0.5
    split = []
    for message in messages:
        calls = message.pop("tool_calls", ())
        if not (interleaves and message["role"] == "tool"):
            split.append(message)
        for made in calls:
            split.append({"role": "assistant", "content": "", "tool_calls": [made]})
            split += [results[made["id"]]] * interleaves
    return split


REWRITES = [
    drop_or_move_thoughts,
    change_ids,
    rewrite_arguments,
    trim_and_mark,
    split_texts,
    reorder_results,
    split_turns,
]


def rewritten(messages, rng):
    messages = copy.deepcopy(messages)
    for rewrite in REWRITES:
        if rng.random() < 0.5:
            messages = rewrite(messages, rng)
    return messages


def rewritten_tools(rng):
    parameters = PARAMETERS | {
        "required": ["line", "path"],
        "additionalProperties": False,
        "$schema": "s",
        "title": "T",
    }
    strict = [tool | {"function": tool["function"] | {"parameters": parameters, "strict": True}} for tool in TOOLS]
    return rng.sample(rng.choice([TOOLS, strict]), 2)


def play(client, rng, script, rewrites):
    messages = client.ask([{"role": "system", "content": "Be brief."}, user("do it")], script[0])
    for text in script[1:]:
        sent = rewritten(messages, rng) if rewrites else messages
        messages = messages + client.ask(sent, text, rewritten_tools(rng) if rewrites else TOOLS)[len(sent) :]
    return messages


@pytest.mark.parametrize("seed", range(40))
def test_a_history_of_the_same_meaning_stays_one_sample(seed):
    rng = random.Random(seed)
    script = [random_completion(rng, rng.randrange(4)) for _ in range(6)]
    client = Client()
    play(client, rng, script, rewrites=True)
    assert client.learned() == ["".join(script)]
    result_ids = [line.removeprefix("result of ") for line in client.prompts[-1].splitlines() if "result of" in line]
    assert result_ids == sorted(set(result_ids))
    assert len(result_ids) == "".join(script[:-1]).count("<tool_call>")


def change_argument(changes):
    return lambda messages, rng: rng.choice(calls_in(messages))["function"]["arguments"].update(changes)


def append_to(role):
    def edit(messages, rng):
        rng.choice(of_role(messages, role))["content"] += "!"

    return edit


def swap_results(messages, rng):
    messages[3]["content"], messages[4]["content"] = messages[4]["content"], messages[3]["content"]


EDITS = {
    **{f"{role} text": append_to(role) for role in ("system", "user", "assistant", "tool")},
    "another value": change_argument({"line": 99}),
    "space in a value": change_argument({"path": "a  b"}),
    "not the default": change_argument({"force": True}),
    "a further argument": change_argument({"note": ""}),
    "another tool": lambda messages, rng: rng.choice(calls_in(messages))["function"].update(name="other"),
    "another thought": lambda messages, rng: messages[2].update(content="<think>new</think>" + messages[2]["content"]),
    "words joined": lambda messages, rng: messages[1].update(content="doit"),
    "results swapped": swap_results,
    "a turn left out": lambda messages, rng: messages.__delitem__(slice(2, 5)),
    "a call added": lambda messages, rng: messages[-1]["tool_calls"].append(
        {"id": "x", "function": {"name": "view", "arguments": {"path": "x", "line": 1}}}
    ),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("seed", range(3))
def test_a_history_of_another_meaning_starts_a_sample(edit, seed):
    rng = random.Random(seed)
    script = [random_completion(rng, 2) for _ in range(3)]
    client = Client()
    messages = copy.deepcopy(play(client, rng, script, rewrites=True))
    known = messages[:-2]
    EDITS[edit](known, rng)
    client.ask([*known, *messages[-2:]], f"after{END}")
    assert client.learned() == ["".join(script), f"after{END}"]


def test_other_tools_start_a_sample():
    client = Client()
    client.ask(client.ask([user("a")], f"one{END}"), f"two{END}", TOOLS[:1])
    assert client.learned() == [f"one{END}", f"two{END}"]


def test_side_conversations_leave_the_main_one_whole():
    client = Client()
    main = client.ask([user("task")], f"<think>a</think>1{END}")
    client.ask([user("a title for: task")], f"title{END}", [])
    subagent = client.ask([user("subtask")], f"s1{END}")
    client.ask([*main[:-1], user("sum this up")], f"summary{END}")
    assert "<think>a</think>1" in client.prompts[-1]
    main = client.ask(main, f"2{END}")
    client.ask(subagent, f"s2{END}")
    client.ask(main, f"3{END}")
    client.ask([*main[:-1], user("what next?")], f"guess{END}")
    client.ask([*main, {"role": "assistant", "content": "3"}, user("end")], f"4{END}")
    learned = [text.replace(END, " ").strip() for text in client.learned()]
    assert learned == ["<think>a</think>1 2 3 4", "title", "s1 s2", "summary", "guess"]


def test_of_two_tries_with_one_answer_the_thought_tells_which_goes_on():
    client = Client()
    first = client.ask([user("a")], f"<think>x</think>yes{END}")
    client.ask([user("a")], f"<think>y</think>yes{END}")
    client.ask(first, f"next{END}")
    assert client.learned() == [f"<think>x</think>yes{END}next{END}", f"<think>y</think>yes{END}"]


def test_a_stop_string_may_be_put_back():
    client = Client()
    messages = client.ask([user("a")], "<code>x</code>", stop=("</code>",))
    messages[1]["content"] += "</code>"
    client.ask(messages, f"next{END}")
    assert client.learned() == [f"<code>x</code>next{END}"]


def test_a_clients_own_message_may_follow_the_models():
    client = Client()
    question, answer, more = client.ask([user("a")], f"one{END}")
    messages = client.ask([question, answer, {"role": "assistant", "content": "mine"}, more], f"two{END}")
    client.ask(messages, f"three{END}")
    assert client.learned() == [f"one{END}two{END}three{END}"]


def test_a_workflow_that_drops_thoughts_from_its_own_messages_is_obeyed():
    client = Client(match_by_meaning=False)
    messages = client.ask([user("a")], f"<think>x</think>one{END}")
    messages[1]["content"] = "one"
    client.ask(messages, f"two{END}")
    assert len(client.learned()) == 2
    assert "<think>x" not in client.prompts[-1]


NESTED = {
    "properties": {"edits": {"anyOf": [{"items": {"$ref": "#/$defs/Edit"}}, {"type": "null"}]}},
    "$defs": {"Edit": {"properties": {"all": {"default": False}, "old": {}}}},
}


@pytest.mark.parametrize(
    ("known", "sent", "is_same"),
    [
        ({"edits": [{"old": "a"}]}, {"edits": [{"old": "a", "all": False}]}, True),
        ({"edits": [{"old": "a"}]}, {"edits": [{"old": "a", "all": 0}]}, False),
        ({"edits": json.dumps([{"old": "a"}])}, {"edits": [{"old": "a"}]}, True),
        ({"edits": [{"all": "True"}]}, {"edits": [{"all": True}]}, True),
        ({"edits": [{"old": "1"}]}, {"edits": [{"old": "1.0"}]}, False),
        ({"edits": [{"old": 1}]}, {"edits": [{"old": True}]}, False),
        ({"edits": [1, 2]}, {"edits": [2, 1]}, False),
        ({"edits": [], "unknown": 1}, {"edits": []}, True),
        ({"edits": []}, {"edits": [], "unknown": 1}, False),
        ({"edits": []}, {}, False),
    ],
)
def test_which_arguments_are_the_same(known, sent, is_same):
    assert same_arguments(known, sent, NESTED) == is_same


def test_matching_compares_each_entry_about_twice_however_many_turns_there_are(monkeypatch):
    client = Client()
    messages = [user("a")]
    for line in range(40):
        messages = client.ask(messages, call("view", path="a", line=line) + END)
    compared = []
    monkeypatch.setattr(history, "same_arguments", lambda *arguments: compared.append(arguments) or True)
    client.ask(messages, END)
    assert 40 <= len(compared) <= 80


def test_of_a_huge_message_only_enough_is_tokenized_to_know_that_it_has_no_room():
    turn = Client(max_length=100).transcript.prepare(ChatRequest([user("a" * 2**20)]))
    assert 100 < len(turn.tokens) <= 2**18
