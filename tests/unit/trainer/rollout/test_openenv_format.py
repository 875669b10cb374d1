"""OpenEnv's actions and observations as text."""

import pytest

from nrl_trainer.rollout.environments.openenv_format import ActionFormat, observation_text

TEXT = {"type": "string"}
NUMBER = {"type": "integer"}


def action_format(required, **fields):
    return ActionFormat({"properties": {"metadata": {"type": "object"}, **fields}, "required": required})


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        (action_format(["code"], code=TEXT), {"code": 'say {"a": 1}'}),
        (action_format(["code"], code=TEXT, seconds=NUMBER), {"code": 'say {"a": 1}'}),
        (action_format([], code=TEXT), {"code": 'say {"a": 1}'}),
        (action_format(["a"], a=NUMBER), {"a": 1}),
        (action_format(["a"], a=TEXT | {"enum": ["x"]}), {"a": 1}),
        (action_format(["a", "b"], a=TEXT, b=TEXT), {"a": 1}),
    ],
)
def test_a_completion_is_the_action_only_if_that_is_one_free_text(action, expected):
    assert action.parse('say {"a": 1}') == expected
    assert bool(action.instruction) == ("a" in expected)


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ('{"a": 1} or rather ```json\n{"a": {"b": 2}}\n```', {"a": {"b": 2}}),
        ('{ {"a": "}"} {"a":', {"a": "}"}),
        ("[1] and {a: 1}", None),
        ("", None),
    ],
)
def test_the_last_whole_object_counts(completion, expected):
    assert action_format(["a"], a=NUMBER).parse(completion) == expected


def test_metadata_is_shown_only_where_a_reset_has_nothing_else():
    metadata = {"metadata": {"task": "Open it."}}
    assert observation_text(metadata | {"text": "Hi", "hint": None}, is_first=True) == "Hi"
    assert observation_text(metadata | {"left": 0}) == '{"left": 0}'
    assert observation_text(metadata) == ""
    assert observation_text(metadata, is_first=True) == "Open it."
