"""Tells whether the user has stopped or edited a run since an attempt began."""

import hashlib
import json

from nrl_api.spec.root import LIVE_FIELDS, Spec
from nrl_api.status import Attempt
from nrl_operator.policy.observed import Observed


def spec_hash(spec: Spec) -> str:
    """Returns a hash of the fields that cannot change under a live attempt.

    It leaves defaults out, so that a new field in a new operator disturbs no live run.
    """
    fields = spec.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude=LIVE_FIELDS)
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]


def resume_count(spec: Spec) -> int:
    return (spec.resume.count or 0) if spec.resume else 0


def was_edited(observed: Observed, attempt: Attempt) -> bool:
    """Whether the spec is no longer the one that the attempt ran."""
    return observed.spec is not None and spec_hash(observed.spec) != attempt.spec_hash


def user_wants_stop(observed: Observed, attempt: Attempt) -> bool:
    """Whether the run is suspended, or its spec has changed.

    A changed spec means that the run was stopped, edited and resumed between two reconciles.
    """
    return observed.settings.suspend or was_edited(observed, attempt)
