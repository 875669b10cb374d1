"""Reads a row's tests, in nrl's own layout or in that of MBPP or HumanEval."""

import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from nrl_api.errors import UserError
from nrl_api.spec.data import DataSet
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.data.table import Row, Table, column_key
from nrl_trainer.data.values import as_model_text, decode_nested, is_nan, without_nulls
from nrl_trainer.experience import Messages
from nrl_trainer.rewards.code import blocks
from nrl_trainer.rewards.code.analysis import SourceTests, analyze, entry_name_of

TEST_COLUMNS = ("tests", "test_list", "test")  # The first that a row has counts.
_SETUP_COLUMNS = ("test_imports", "test_setup_code")
_MBPP_TASK_COLUMNS = ("prompt", "text")  # Of the sanitized set and of the full one.
_LAYOUTS = "Python source, a list of such, or a list of {input, output}"


class Case(NamedTuple):
    """What a program reads, and what it must then print."""

    input: str
    output: str


RowTests = SourceTests | list[Case]


def read_tests(columns: Row, prompt: str | Messages) -> RowTests:
    """Returns the row's tests, or raises a UserError that says what is wrong with them."""
    column = next((name for name in TEST_COLUMNS if _items(columns.get(name))), None)
    if not column:
        raise UserError("this row has no tests")
    items = _items(columns[column])
    if all(isinstance(item, dict) for item in items):
        return [case for item in items for case in _cases(item, column)]
    sources = [source for name in (*_SETUP_COLUMNS, column) for source in _sources(columns.get(name), name)]
    entry_point = "".join(_sources(columns.get("entry_point"), "entry_point")).strip()
    prompt_code = blocks.prompt_code(_last_user_text(prompt), entry_name_of(entry_point)) if entry_point else ""
    return analyze(sources, prompt_code, entry_point)


def showing_first_test(source: DataSet, table: Table, spec: TrainingSpec) -> DataSet:
    """Gives a set in MBPP's layout a `promptTemplate`, since its tasks do not name the function that the tests call.

    It shows only the first test, so that a solution which returns the shown answer fails the others.
    """
    rewards = getattr(source, "rewards", None) or spec.rewards or ()
    if source.prompt_template or not any(reward.name == "code" for reward in rewards):
        return source
    first_row = {column_key(name): value for name, value in table.rows[0].items()}
    candidates = [column_key(source.columns.prompt)] if source.columns.prompt else _MBPP_TASK_COLUMNS
    task_column = next((name for name in candidates if first_row.get(name)), None)
    is_text = task_column in _MBPP_TASK_COLUMNS and isinstance(decode_nested(first_row[task_column]), str)
    if not is_text or "tests" in first_row or not isinstance(decode_nested(first_row.get("test_list")), list):
        return source
    template = f"{{{task_column}}}\nYour code should pass this test:\n{{test_list[0]}}"
    return source.model_copy(update={"prompt_template": template})


def _items(cell: Any) -> list[Any]:
    """Returns what a cell holds as a list, without the items that are empty."""
    value = decode_nested(cell)
    items = map(decode_nested, value) if isinstance(value, list) else [value]
    return [item for item in items if item is not None and not is_nan(item) and str(item).strip()]


def _sources(cell: Any, column: str) -> list[str]:
    items = _items(cell)
    if not all(isinstance(item, str) for item in items):
        raise UserError(f"{column} must be {_LAYOUTS if column in TEST_COLUMNS else 'text'}")
    return [textwrap.dedent(item) if item[0] in " \t\r\n" else item for item in items]


def _cases(item: dict[str, Any], column: str) -> list[Case]:
    """Reads one `{input, output}`, or APPS's `{inputs, outputs}`, which has a list under each."""
    item = without_nulls(item)
    if item.get("fn_name") or item.get("testtype") == "functional":
        raise UserError(f"{column} has a function's arguments as its inputs; write those tests as assertions")
    if "output" in item:
        return [Case(_stream_text(item.get("input", ""), column), _stream_text(item["output"], column))]
    inputs = item.get("inputs")
    outputs = item.get("outputs")
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs) > 0):
        raise UserError(f"{column} must be {_LAYOUTS}, and has an object with the keys {', '.join(item) or 'none'}")
    pairs = zip(inputs, outputs, strict=True)
    return [Case(_stream_text(given, column), _stream_text(expected, column)) for given, expected in pairs]


def _stream_text(value: Any, column: str) -> str:
    lines: Sequence[Any] = [as_model_text(line) for line in (value if isinstance(value, list) else [value])]
    if not all(isinstance(line, str) for line in lines):
        raise UserError(f"each input and output in {column} must be text, or a list of lines")
    return "\n".join(lines).replace("\r\n", "\n")


def _last_user_text(prompt: str | Messages) -> str:
    if isinstance(prompt, str):
        return prompt
    contents = [message.get("content") for message in prompt if message.get("role") == "user"]
    return next((content for content in reversed(contents) if isinstance(content, str)), "")
