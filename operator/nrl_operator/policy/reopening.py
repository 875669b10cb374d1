"""Tells whether an edit resumes a run that has succeeded or failed.

| The run has | It resumes when |
|---|---|
| Failed | Any field changes that a live run could not take up, since that may be the remedy |
| Succeeded | The edit gives it more to do: more steps or epochs, or a program's other command or code |
| Either | `spec.resume` makes a new request |

So a new image or queue for all the manifests of a repository gives no GPUs to runs that have finished.
"""

import hashlib
import json

from nrl_api.spec.root import Spec
from nrl_api.status import EndedSpec, Phase
from nrl_operator.policy.observed import Observed
from nrl_operator.policy.spec_changes import resume_count, spec_hash
from nrl_operator.policy.updates import updated


def ended_spec(spec: Spec, phase: Phase) -> EndedSpec:
    """Returns what to remember of the spec of a run that has just reached that phase."""
    rewind = spec.resume.rewind if spec.resume else None
    remembered = EndedSpec(
        hash=_program_hash(spec) if phase is Phase.SUCCEEDED else spec_hash(spec.model_copy(update={"resume": None})),
        resume_count=resume_count(spec),
        rewind=rewind.key if rewind else None,
    )
    if phase is not Phase.SUCCEEDED or spec.entrypoint:
        return remembered
    epochs = spec.training.epochs
    return updated(remembered, epochs=epochs) if epochs else updated(remembered, steps=spec.training.steps)


def after_edit(old: EndedSpec | None, spec: Spec, phase: Phase) -> EndedSpec:
    """Returns the same for a run that stays ended. No edit undoes the steps or the rewind that it has carried out."""
    new = ended_spec(spec, phase)
    return updated(new, steps=old.steps, epochs=old.epochs, rewind=new.rewind or old.rewind) if old else new


def is_resumed(observed: Observed, phase: Phase) -> bool:
    """Whether the ended run has just been edited in a way that asks for another attempt.

    Without a new generation it never is, so an operator that hashes specs otherwise reruns nothing.
    """
    spec = observed.spec
    if not spec or observed.is_pruned or observed.status.observed_generation == observed.generation:
        return False
    if phase is Phase.SUCCEEDED and _has_more_steps(observed, spec):
        return True
    old = observed.status.ended_spec
    if not old:  # Its spec was not valid, or it ended under an earlier release and this one has not seen it unedited.
        last = observed.last_attempt
        if phase is Phase.SUCCEEDED:
            return spec.resume is not None
        return spec_hash(spec) != last.spec_hash if last else True
    new = ended_spec(spec, phase)
    return new.hash != old.hash or new.resume_count > old.resume_count or new.rewind not in (None, old.rewind)


def _has_more_steps(observed: Observed, spec: Spec) -> bool:
    """Whether a run of our trainer asks for more than it has finished. If that is not known, it does not."""
    if spec.entrypoint or spec.mode == "evaluate":
        return False
    old = observed.status.ended_spec
    if spec.training.epochs:
        return old is not None and spec.training.epochs > (old.epochs or 0)
    if old and old.steps is not None:
        return spec.training.steps > old.steps
    progress = observed.status.progress
    return progress is not None and spec.training.steps + spec.warm_up_steps > (progress.total_steps or progress.step)


def _program_hash(spec: Spec) -> str:
    program = [spec.entrypoint, spec.code and spec.code.without_defaults()] if spec.entrypoint else []
    return hashlib.sha256(json.dumps(program, sort_keys=True).encode()).hexdigest()[:16]
