"""Scorers and groups for the tests of rewards."""

from types import SimpleNamespace

from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.data.table import Table
from nrl_trainer.experience import Episode, Group, Prompt
from nrl_trainer.hub.client import HubClient
from nrl_trainer.preflight.findings import Findings
from nrl_trainer.preflight.rewards import RewardChecks
from nrl_trainer.rewards.protocol import TrlTrainerState
from nrl_trainer.samples import Completion, Sample
from tests.support.common import spec

SOUND_IMAGE = SimpleNamespace(broken=set(), deferred=set())


def scorer(*rewards, rows=(), code_snapshot=None, models=False, **changes):
    """Returns a scorer that was checked against `rows`, if there are any. A reward may be just its name."""
    listed = [{"name": reward} if isinstance(reward, str) else reward for reward in rewards]
    findings = Findings()
    checks = RewardChecks(
        spec(rewards=listed or None, **changes), code_snapshot or CodeSnapshot(), SOUND_IMAGE, findings
    )
    if rows:
        checks.check_columns("train", Table.of(rows, "rows"), "answer" if "answer" in rows[0] else None)
    if models:
        checks.check_auxiliary_models(HubClient(), lambda _: None)
    findings.raise_if_any()
    return checks.build_scorer()


def episode(text, **more):
    """Returns an episode with a token for each character."""
    return Episode((Sample([0], Completion([*map(ord, text)], [0.0] * len(text))),), text, **more)


def group(*episodes, content="q", field="train", where="row", **columns):
    listed = [episode(item) if isinstance(item, str) else item for item in episodes]
    return Group(Prompt(where, content, [0], columns, field), listed)


def score(scorer, *groups, at_least=1, seed=0, state=None):
    return scorer.score(groups, at_least=at_least, seed=seed, state=state or TrlTrainerState())
