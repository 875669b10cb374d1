"""Models that preflight refuses, since we would train them wrongly."""

import pytest

from nrl_api.errors import UserError
from tests.support.common import tiny_model
from tests.support.trainer.checking import checked_inputs


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("mamba", {}, "cannot keep packed samples apart"),
        ("gemma2", {}, "plain scaled dot-product attention"),
        ("llama", {"rollout": {"maxNewTokens": 256}}, "maxNewTokens: leaves no room"),
        ("llama", {"model": {"name": "./missing"}}, "there is no folder"),
    ],
)
def test_a_model_that_we_would_train_wrongly_is_refused(tmp_path, family, changes, words):
    with pytest.raises(UserError, match=words):
        checked_inputs(**{"model": {"name": str(tiny_model(tmp_path, family))}} | changes)
