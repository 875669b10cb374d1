"""The checks of `cluster.trainer.alternatives` that the plugin and the operator make, and the API server does not."""

import pytest

from nrl_api.errors import UserError
from nrl_api.schema.validation import validate
from nrl_api.spec.training_spec import TrainingSpec
from tests.support.common import spec

TENSOR_PARALLEL = {"training": {"backend": "megatron", "parallelism": {"tensor": 4}}}


@pytest.mark.parametrize(
    ("trainer", "changes", "words"),
    [
        (
            {"gpus": 8, "alternatives": [{"gpus": 4}, {"gpus": 2}]},
            TENSOR_PARALLEL,
            r"alternatives\[1\]: with it, train",
        ),
        ({"alternatives": [{"gpus": 1}]}, {}, r"alternatives\[0\]: has GPUs, and the first choice has none"),
        ({"gpus": 8, "alternatives": [{"gpus": 8}]}, {}, r"alternatives\[0\]: is the same hardware"),
        ({"gpus": 8, "alternatives": [{"gpus": 4}, {"gpus": 4}]}, {}, r"alternatives\[1\]: is the same hardware"),
    ],
)
def test_an_alternative_that_cannot_work_is_refused(trainer, changes, words):
    document = spec().without_defaults() | changes | {"cluster": {"trainer": trainer}}
    with pytest.raises(UserError, match=words):
        validate(TrainingSpec, document, lambda _: "spec.")
