"""Asks for a run's stored completions, in the same way for `samples`, the web UI and the Python client."""

from typing import Any

from pydantic import ValidationError

from nrl_api.errors import UserError, suggestion
from nrl_operator.transfer.queries import FindRollouts
from nrl_operator.transfer.rollout_search import FoundRollouts, Order, RolloutFilter

_DEFAULT_LIMIT = 10
_DEFAULT_LIMIT_FOR_A_ROW = 100  # Each step has a whole group of them.


def query_for(
    spec: dict[str, Any],
    *,
    order: Order = "newest",
    search: str | None = None,
    row: int | None = None,
    source: str | None = None,
    evaluation: bool = False,
    step: int | None = None,
    limit: int | None = None,
) -> FindRollouts:
    """Returns the query. Without `evaluation` and `source`, it is for training's completions if the run makes any."""
    fields: dict[str, object] = {"order": order, "text": search, "row_id": row, "source": source, "step": step}
    if evaluation or spec.get("mode") in ("evaluate", "learn"):
        fields["split"] = "eval"
    elif not source or source in _training_sources(spec):  # An evaluation set may have the same name.
        fields["split"] = "train"
    default_limit = _DEFAULT_LIMIT if row is None else _DEFAULT_LIMIT_FOR_A_ROW
    try:
        return FindRollouts(wanted=RolloutFilter(**fields, limit=default_limit if limit is None else limit))
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{problem['loc'][0]}: {problem['msg']}") from None


def rows_to_show(query: FindRollouts, found: FoundRollouts) -> list[dict[str, Any]]:
    """Returns the rows in the order in which to read them. One prompt's go from its first step to its last."""
    follows_a_prompt = query.wanted.row_id is not None and query.wanted.order == "newest"
    return sorted(found.rows, key=lambda row: row["step"]) if follows_a_prompt else found.rows


def why_none(name: str, spec: dict[str, Any], query: FindRollouts, found: FoundRollouts) -> str:
    """Says why a search has found nothing."""
    if not found.steps and spec.get("rollout", {}).get("storeCompletions") is False:
        return f"{name} stores no completions, since spec.rollout.storeCompletions is false"
    if not found.steps:
        return f"{name} has stored no completions so far"
    if query.wanted.source and query.wanted.source not in found.sources:
        return f"{name} has no completions of that source; {suggestion(query.wanted.source, found.sources)}"
    first, last = found.steps
    return f"no completion of {name} matches; it has those of steps {first} to {last}"


def _training_sources(spec: dict[str, Any]) -> list[str | None]:
    return [source.get("name") for source in spec.get("data", {}).get("mixture", ())] or ["train"]
