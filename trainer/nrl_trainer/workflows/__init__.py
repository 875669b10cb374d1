"""Runs the user's programs of several turns, and keeps the tokens that the model sampled in them."""

from nrl_trainer.workflows.episodes import Episodes
from nrl_trainer.workflows.program import Program, load
from nrl_trainer.workflows.session import AsyncSession, Session

__all__ = ["AsyncSession", "Episodes", "Program", "Session", "load"]
