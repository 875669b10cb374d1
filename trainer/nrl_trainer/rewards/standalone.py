"""Scores completions from a file, for `kubectl nrl score`, which gets the results as plain values."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.schema.base import Json
from nrl_api.spec.data import Columns, DataSet
from nrl_api.spec.rewards import Reward
from nrl_api.spec.root import TrainingSpec
from nrl_trainer import user_code
from nrl_trainer.data.columns.roles import ColumnFinder, ColumnRoles
from nrl_trainer.data.conversations.row_parser import parse_row
from nrl_trainer.data.readers import sources
from nrl_trainer.data.row_view import is_verl, with_standard_columns
from nrl_trainer.data.table import Row, Table, column_key
from nrl_trainer.data.values import as_text
from nrl_trainer.experience import Episode, Group, Prompt
from nrl_trainer.rewards import reward_set
from nrl_trainer.rewards.functions import FunctionReward
from nrl_trainer.rewards.judge import JudgeReward
from nrl_trainer.rewards.protocol import RewardFailure, RewardFn, TrainerState
from nrl_trainer.rewards.scorer import Scorer, with_reward
from nrl_trainer.samples import Completion, Sample

_COMPLETION = "completion"
_TOKENS = "completion_ids"


def score_file(spec: TrainingSpec, field: str, file: Path, project: Path) -> Iterator[tuple[str, Json]]:
    """Each row's place in the file, and its result by the rewards of the data set `field`."""
    listed = reward_set.reward_list_field(spec, field)
    if listed not in spec.reward_lists:
        raise UserError("spec.rewards: this run has no rewards to score with; a workflow's own needs its episodes")
    rewards = spec.reward_lists[listed]
    folders = reward_set.CodePaths(project, Path.cwd())
    graders = [reward_set.load(reward, listed, spec, folders) for reward in rewards]
    table, layout = _read(file, spec, field)
    _require_fit(dict(zip((reward.curve for reward in rewards), graders, strict=True)), table, layout, field)
    needs_tokens = any(map(_needs_tokens, rewards, graders)) and _TOKENS not in table.columns
    tokenizer = _tokenizer(spec) if needs_tokens else None

    rows = [_scorable(table, index, layout, field, tokenizer) for index in range(len(table.rows))]
    by_prompt = [list(run) for _, run in groupby(rows, lambda row: (row[0].content, row[0].columns))]
    groups = {at: Group(run[0][0], [episode for _, episode in run]) for at, run in enumerate(by_prompt)}
    scorer = Scorer(spec, reward_set.RewardSet(folders, {listed: graders}))
    marks = scorer.marks(groups, spec.training.seed, TrainerState(max_steps=spec.training.steps))
    for at, run in enumerate(by_prompt):
        for (prompt, episode), outcomes in zip(run, marks[at], strict=True):
            errors = {
                reward.curve: outcome.summary for reward, outcome in outcomes if isinstance(outcome, RewardFailure)
            }
            scored = with_reward(episode, outcomes) or episode
            optional = {"extra": scored.extra, "errors": errors}
            result: Json = {"reward": scored.reward, "parts": scored.parts}
            yield prompt.where, result | {key: value for key, value in optional.items() if value}


def _read(file: Path, spec: TrainingSpec, field: str) -> tuple[Table, ColumnRoles | None]:
    """The rows with the names that rewards get. There is no layout if the file has no prompts."""
    table = sources.read(DataSet(path=str(file)), field, None, None)
    if not len(table.rows):
        raise UserError(f"--completions: {file} has no rows")
    present = set(map(column_key, table.columns))
    if _COMPLETION not in present:
        raise UserError(one_line(f"{file}: has no column {_COMPLETION}; {suggestion(_COMPLETION, table.columns)}"))
    # A run's own samples have the usual names, whatever the data set calls its columns.
    named = spec.data.sets[field].columns.document() if field in spec.data.sets else {}
    wanted = Columns.model_validate({role: name for role, name in named.items() if column_key(name) in present})
    source = DataSet(path=str(file), columns=wanted)
    others = [name for name in table.columns if column_key(name) != _COMPLETION]
    # A run's own samples have the prompt that the template made, and not its columns.
    if field in spec.data.sets and "prompt" not in present:
        source = source.model_copy(update={"prompt_template": spec.data.sets[field].prompt_template})
    names = ColumnFinder(source, others, field, verl=is_verl(table))
    layout = None
    with suppress(UserError):
        layout = names.roles("prompts")
    return with_standard_columns(table, names.answer(), layout), layout


def _require_fit(graders: dict[str, RewardFn], table: Table, layout: ColumnRoles | None, field: str) -> None:
    problems = []
    for label, grader in graders.items():
        if isinstance(grader, JudgeReward) or (isinstance(grader, FunctionReward) and grader.asks_models):
            problems.append(f"{label} asks an auxiliary model, and score loads none; leave it out of the rewards")
        elif not layout and isinstance(grader, FunctionReward) and grader.takes("prompts"):
            problems.append(f"{label} takes prompts; give each completion its prompt in a column prompt")
        else:
            problems += [f"{label} {problem}" for problem in grader.problems(table.columns, field)]
    if problems:
        raise UserError(*(one_line(f"--completions: the reward {problem}") for problem in problems))


def _needs_tokens(reward: Reward, grader: RewardFn) -> bool:
    """A function may also take them out of its `**`."""
    if isinstance(grader, FunctionReward):
        return _TOKENS.encode() in user_code.source_of(grader.function)
    return reward.name == "length"


def _tokenizer(spec: TrainingSpec) -> Any:
    from nrl_trainer.models import pretrained

    return pretrained.read_tokenizer(spec.model, pretrained.fetch(spec.model, weights=False))


def _scorable(
    table: Table, index: int, layout: ColumnRoles | None, field: str, tokenizer: Any
) -> tuple[Prompt, Episode]:
    row = table.rows[index]
    where = table.locate(index)
    try:
        episode = _episode(row, tokenizer)
        content = parse_row(row, layout, field, has_template=True).content if layout else ""
    except UserError as error:
        raise UserError(one_line(f"{where}: {error}")) from None
    columns = {name: value for name, value in row.items() if column_key(name) not in (_COMPLETION, _TOKENS, "prompt")}
    return Prompt(where, content, [], columns, field), episode


def _episode(row: Row, tokenizer: Any) -> Episode:
    """A completion is text, or messages of which the last is the assistant's."""
    completion = as_text(row[_COMPLETION]) or ""
    messages = completion if isinstance(completion, list) else None
    text = messages[-1].get("content") if messages and isinstance(messages[-1], dict) else completion
    if not isinstance(text, str):
        raise UserError(f"{_COMPLETION} must be text, or messages that end with text")
    tokens = tokenizer.encode(text, add_special_tokens=False) if tokenizer else row.get(_TOKENS) or []
    if not isinstance(tokens, list):
        raise UserError(f"{_TOKENS} must be a list of token ids")
    return Episode((Sample([], Completion(tokens, [])),), text, messages)
