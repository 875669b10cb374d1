"""Scores completions from a file, for `kubectl nrl score`, which gets the results as plain values."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.schema.base import Json
from nrl_api.spec.data import Columns, DataSet
from nrl_api.spec.rewards import Reward
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer import user_code
from nrl_trainer.data.columns.roles import ColumnFinder, ColumnRoles
from nrl_trainer.data.conversations.row_parser import parse_row
from nrl_trainer.data.readers import sources
from nrl_trainer.data.row_view import is_verl, with_standard_columns
from nrl_trainer.data.table import Row, Table, column_key
from nrl_trainer.data.values import as_text
from nrl_trainer.experience import Episode, Group, Prompt
from nrl_trainer.rewards.code.reward import CodeReward
from nrl_trainer.rewards.functions import FunctionReward
from nrl_trainer.rewards.judge import JudgeReward
from nrl_trainer.rewards.protocol import RewardFailure, RewardFn, TrlTrainerState
from nrl_trainer.rewards.reward_model import ModelReward
from nrl_trainer.rewards.reward_set import CodePaths, RewardSet, load_reward, reward_list_field
from nrl_trainer.rewards.scorer import EpisodeScores, Scorer, with_reward
from nrl_trainer.samples import Completion, Sample
from nrl_trainer.sandboxes.bubblewrap import BubblewrapPool

_COMPLETION = "completion"
_TOKENS = "completion_ids"


def score_file(spec: TrainingSpec, field: str, file: Path, project: Path) -> Iterator[tuple[str, Json]]:
    """Yields each row's location in the file, and its result by the rewards of the data set `field`."""
    list_field = reward_list_field(spec, field)
    if list_field not in spec.reward_lists:
        raise UserError("spec.rewards: this run has no rewards to score with; a workflow's own needs its episodes")
    rewards = spec.reward_lists[list_field]
    paths = CodePaths(project, Path.cwd())
    reward_fns = [load_reward(reward, list_field, spec, paths) for reward in rewards]
    table, roles = _read_file(file, spec, field)
    by_label = {reward.curve: reward_fn for reward, reward_fn in zip(rewards, reward_fns, strict=True)}
    _require_fit(by_label, table, roles, field)
    needs_tokens = any(map(_needs_tokens, rewards, reward_fns)) and _TOKENS not in table.columns
    tokenizer = _load_tokenizer(spec) if needs_tokens else None

    rows = [_parse_row(table, index, roles, field, tokenizer) for index in range(len(table.rows))]
    groups = _group_by_prompt(rows)
    scorer = Scorer(spec, RewardSet(paths, {list_field: reward_fns}))
    with ExitStack() as pools:
        if spec.sandbox_pool and any(map(_uses_sandboxes, reward_fns)):
            scorer.run_in_process({}, pools.enter_context(BubblewrapPool(spec.sandbox_pool)))
        state = TrlTrainerState(max_steps=spec.training.steps)
        scores = scorer.scores(dict(enumerate(groups)), spec.training.seed, state)
    scores_by_row = chain.from_iterable(scores.values())
    for (prompt, episode), episode_scores in zip(rows, scores_by_row, strict=True):
        yield prompt.where, _result(episode, episode_scores)


def _group_by_prompt(rows: list[tuple[Prompt, Episode]]) -> list[Group]:
    """Makes a group of each run of consecutive rows with the same prompt and columns."""
    groups: list[Group] = []
    for prompt, episode in rows:
        previous = groups[-1].prompt if groups else None
        if previous and (previous.content, previous.columns) == (prompt.content, prompt.columns):
            groups[-1].episodes.append(episode)
        else:
            groups.append(Group(prompt, [episode]))
    return groups


def _result(episode: Episode, episode_scores: EpisodeScores) -> Json:
    scored = with_reward(episode, episode_scores) or episode
    result: Json = {"reward": scored.reward, "parts": scored.parts}
    if scored.extra:
        result["extra"] = scored.extra
    errors = {reward.curve: outcome.summary for reward, outcome in episode_scores if isinstance(outcome, RewardFailure)}
    if errors:
        result["errors"] = errors
    return result


def _read_file(file: Path, spec: TrainingSpec, field: str) -> tuple[Table, ColumnRoles | None]:
    """Returns the rows with the names that rewards get, and the columns' roles, which are None without prompts."""
    table = sources.read(DataSet(path=str(file)), field, None, None)
    if not len(table.rows):
        raise UserError(f"--completions: {file} has no rows")
    present = set(map(column_key, table.columns))
    if _COMPLETION not in present:
        raise UserError(one_line(f"{file}: has no column {_COMPLETION}; {suggestion(_COMPLETION, table.columns)}"))
    # A run's own samples have the usual names, whatever the data set calls its columns.
    configured = spec.data.sets[field].columns.document() if field in spec.data.sets else {}
    columns = Columns.model_validate({role: name for role, name in configured.items() if column_key(name) in present})
    source = DataSet(path=str(file), columns=columns)
    other_columns = [name for name in table.columns if column_key(name) != _COMPLETION]
    # A run's own samples have the prompt that the template made, and not its columns.
    if field in spec.data.sets and "prompt" not in present:
        source = source.model_copy(update={"prompt_template": spec.data.sets[field].prompt_template})
    finder = ColumnFinder(source, other_columns, field, verl=is_verl(table))
    roles = None
    with suppress(UserError):
        roles = finder.roles("prompts")
    return with_standard_columns(table, finder.answer(), roles), roles


def _require_fit(reward_fns: dict[str, RewardFn], table: Table, roles: ColumnRoles | None, field: str) -> None:
    problems = []
    for label, reward_fn in reward_fns.items():
        if isinstance(reward_fn, JudgeReward | ModelReward) or (
            isinstance(reward_fn, FunctionReward) and reward_fn.uses_auxiliary_models
        ):
            problems.append(f"{label} asks an auxiliary model, and score loads none; leave it out of the rewards")
        elif not roles and isinstance(reward_fn, FunctionReward) and reward_fn.takes("prompts"):
            problems.append(f"{label} takes prompts; give each completion its prompt in a column prompt")
        else:
            problems += [f"{label} {problem}" for problem in reward_fn.problems(table.columns, field)]
    if problems:
        raise UserError(*(one_line(f"--completions: the reward {problem}") for problem in problems))


def _uses_sandboxes(reward_fn: RewardFn) -> bool:
    return isinstance(reward_fn, CodeReward) or (isinstance(reward_fn, FunctionReward) and reward_fn.uses_sandbox)


def _needs_tokens(reward: Reward, reward_fn: RewardFn) -> bool:
    """Whether the reward reads token ids. A function's source is searched, since it may take them from `**`."""
    if isinstance(reward_fn, FunctionReward):
        return _TOKENS.encode() in user_code.source_of(reward_fn.function)
    return reward.name == "length"


def _load_tokenizer(spec: TrainingSpec) -> Any:
    from nrl_trainer.models import pretrained

    return pretrained.read_tokenizer(spec.model, pretrained.fetch(spec.model, weights=False))


def _parse_row(
    table: Table, index: int, roles: ColumnRoles | None, field: str, tokenizer: Any
) -> tuple[Prompt, Episode]:
    row = table.rows[index]
    location = table.locate(index)
    try:
        episode = _parse_episode(row, tokenizer)
        content = parse_row(row, roles, field, has_template=True).content if roles else ""
    except UserError as error:
        raise UserError(one_line(f"{location}: {error}")) from None
    columns = {name: value for name, value in row.items() if column_key(name) not in (_COMPLETION, _TOKENS, "prompt")}
    return Prompt(location, content, [], columns, field), episode


def _parse_episode(row: Row, tokenizer: Any) -> Episode:
    """Reads a row's completion, which is text, or messages of which the last is the assistant's."""
    completion = as_text(row[_COMPLETION]) or ""
    messages = completion if isinstance(completion, list) else None
    text = messages[-1].get("content") if messages and isinstance(messages[-1], dict) else completion
    if not isinstance(text, str):
        raise UserError(f"{_COMPLETION} must be text, or messages that end with text")
    tokens = tokenizer.encode(text, add_special_tokens=False) if tokenizer else row.get(_TOKENS) or []
    if not isinstance(tokens, list) or not all(isinstance(token, int) and 0 <= token < 2**31 for token in tokens):
        raise UserError(f"{_TOKENS} must be a list of token ids")
    return Episode((Sample([], Completion(tokens, [])),), text, messages)
