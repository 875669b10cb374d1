"""What `serve` refuses before it creates anything."""

import pytest

from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.launch.serving import start_server
from nrl_api.errors import UserError
from tests.support.common import manifest

STATUS = {"runDirectory": "/workspace/runs/demo-0123abcd", "checkpoints": [{"step": 4}]}


@pytest.mark.parametrize(
    ("changes", "checkpoint", "words"),
    [
        ({"algorithm": {"name": "reward-model"}}, "latest", "writes no text"),
        ({"entrypoint": ["true"]}, "latest", "a program of its own"),
        ({"mode": "generate"}, "latest", "saves no weights"),
        ({}, "best", "no best checkpoint; choose latest, or step 4"),
        ({}, "3", "no checkpoint of step 3; choose step 4"),
    ],
)
def test_a_checkpoint_that_cannot_answer_is_refused(changes, checkpoint, words):
    with pytest.raises(UserError, match=words):
        start_server(Kubectl(), manifest(**changes) | {"status": STATUS}, checkpoint)
