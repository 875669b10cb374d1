import json
import subprocess
import sys

import pytest

from tests.support.common import CHECKOUT


@pytest.mark.slow
def test_neighbouring_ranks_share_a_node_and_engines_get_whole_groups_of_gpus():
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.support.trainer.placement_probe"], cwd=CHECKOUT, text=True
    )
    ranks, beside, apart = json.loads(output.splitlines()[-1]).values()
    trainers = ranks[0][0], ranks[-1][0]
    assert ranks == [[node, [gpu]] for node in trainers for gpu in "0123"]
    assert trainers[0] > trainers[1], "segments go before ids"
    assert beside == [[node, list(gpus)] for node in trainers for gpus in ("01", "23")]
    assert sorted(gpu for _, gpus in apart for gpu in gpus) == list("0123")
    assert (len(apart), len({*trainers, *(node for node, _ in apart)})) == (2, 3)
