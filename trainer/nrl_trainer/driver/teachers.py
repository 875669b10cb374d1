"""Has the teachers of a distillation score the tokens that a step learns from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nrl_api.errors import UserError
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer import arrays
from nrl_trainer.algorithms.distillation import within_vocabulary
from nrl_trainer.experience import Group
from nrl_trainer.rewards.auxiliary_client import AuxiliaryResponse, reporting_lost_engines, wait_for_all
from nrl_trainer.rewards.protocol import AuxiliaryTransports
from nrl_trainer.samples import Request, Sample, Scoring


@dataclass(frozen=True)
class Teachers:
    """The auxiliary models that `spec.teachers` names. They read the policy's own token ids."""

    spec: TrainingSpec
    models: AuxiliaryTransports
    vocab_size: int  # The policy's.

    def score(self, groups: Sequence[Group]) -> list[Group]:
        """Returns the groups, with the scores of its source's teacher in each completion. The teachers work at once."""
        teacher_names = [self.spec.teacher_of(group.prompt.field) or "" for group in groups]
        requests: dict[str, list[Request]] = {}
        for index, (name, group) in enumerate(zip(teacher_names, groups, strict=True)):
            samples = (sample for episode in group.episodes for sample in episode.samples)
            requests.setdefault(name, []).extend(self._request(sample, index, group) for sample in samples)
        with reporting_lost_engines():
            all_responses = wait_for_all([self.models[name].exchange(batch) for name, batch in requests.items()])
        responses = dict(zip(requests, map(iter, all_responses), strict=True))
        return [self._with_scores(group, responses[name]) for name, group in zip(teacher_names, groups, strict=True)]

    def _request(self, sample: Sample, group_index: int, group: Group) -> Request:
        if sample.images:
            raise UserError(f"{group.prompt.where}: it has images, and a teacher reads only text; remove the row")
        completion = sample.completion
        positions = np.arange(len(sample.prompt), len(sample))
        if completion.loss_mask is not None:
            positions = positions[np.asarray(completion.loss_mask)]
        scoring = Scoring(arrays.ints(positions), self.spec.algorithm.teacher_top_k or 0)
        tokens = arrays.join_ints([sample.prompt, completion.tokens])
        return Request(tokens, seed=0, group=group_index, scoring=scoring)

    def _with_scores(self, group: Group, responses: Iterator[AuxiliaryResponse]) -> Group:
        def scored(sample: Sample) -> Sample:
            response = next(responses)
            if not response.scores:
                raise UserError(f"a completion of {group.prompt.where} cannot be distilled: {response.error}")
            scores = within_vocabulary(response.scores, self.vocab_size)
            return replace(sample, completion=replace(sample.completion, scores=scores))

        episodes = [replace(episode, samples=tuple(map(scored, episode.samples))) for episode in group.episodes]
        return replace(group, episodes=episodes)
