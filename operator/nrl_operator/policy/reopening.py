"""Tells whether an edit resumes a run that has succeeded or failed.

| The run has | It resumes when |
|---|---|
| Failed | Any field changes that a live run could not take up, since that may be the remedy |
| Succeeded | The edit gives it more to do: its length changes, or a program's command or code |
| Either | `spec.resume` makes a new request |

So a new image or queue for all the manifests of a repository gives no GPUs to runs that have finished.
"""

import hashlib
import json

from nrl_api.spec.root import Spec
from nrl_api.status import EndedSpec, Phase
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.spec_changes import resume_count, spec_hash


def ended_spec(spec: Spec, phase: Phase) -> EndedSpec:
    """Returns what to remember of the spec of a run that is in that phase."""
    digest = _work_hash(spec) if phase is Phase.SUCCEEDED else spec_hash(spec.model_copy(update={"resume": None}))
    rewind = spec.resume.rewind if spec.resume else None
    return EndedSpec(hash=digest, resume_count=resume_count(spec), rewind=rewind.key if rewind else None)


def is_resumed(observed: Observed, phase: Phase) -> bool:
    """Whether the ended run has just been edited in a way that asks for another attempt.

    Without a new generation it never is, so an operator that hashes specs otherwise reruns nothing.
    """
    spec = observed.spec
    if not spec or observed.is_pruned or observed.status.observed_generation == observed.generation:
        return False
    old = observed.status.ended_spec
    if not old:  # Its spec was not valid, or it ended under an earlier release and this one has not seen it unedited.
        last = observed.last_attempt
        return spec_hash(spec) != last.spec_hash if last else True
    new = ended_spec(spec, phase)
    return new.hash != old.hash or new.resume_count > old.resume_count or new.rewind not in (None, old.rewind)


def _work_hash(spec: Spec) -> str:
    training = spec.training
    work: list[object]
    if spec.entrypoint:
        work = [spec.entrypoint, spec.code and spec.code.without_defaults()]
    elif spec.mode == "evaluate":
        work = []
    else:
        work = [training.epochs, training.batch_size] if training.epochs else [training.steps]
    return hashlib.sha256(json.dumps(work, sort_keys=True).encode()).hexdigest()[:16]
