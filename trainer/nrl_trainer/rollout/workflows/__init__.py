"""Runs the user's programs of several turns, and keeps the tokens that the model sampled in them."""

from nrl_trainer.rollout.workflows.function import Program, load
from nrl_trainer.rollout.workflows.scheduler import Episodes
from nrl_trainer.rollout.workflows.session import AsyncSession, Session

__all__ = ["AsyncSession", "Episodes", "Program", "Session", "load"]
