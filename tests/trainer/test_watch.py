"""The thread that looks out for stops and stalls, with a fake lookout in place of Ray."""

import signal
import subprocess
import time
from queue import Queue
from unittest import mock

import pytest

from nrl_api.assignment import Assignment
from nrl_api.channel import Channel
from nrl_api.door import Door
from nrl_api.recovery import Deadlines
from nrl_trainer.watch import Interrupted, Watch
from tests.support import spec


@pytest.fixture
def watch(tmp_path):
    quick = spec().model_copy(update={"deadlines": Deadlines.model_construct(stall_seconds=1)})
    folders = dict.fromkeys(("run_directory", "channel", "door"), str(tmp_path))
    endings, handler = Queue(), signal.getsignal(signal.SIGUSR1)
    made = Watch(Assignment(name="run", attempt=1, spec=quick, **folders), Channel(tmp_path, 1), endings.put)
    made.endings = endings
    made.lookout = mock.Mock(**{"look.return_value": False, "stacks.return_value": "ranks", "explain": lambda end: end})
    with made.over(made.lookout):
        yield made
    signal.signal(signal.SIGUSR1, handler)


def stubborn_reward():
    for _ in range(3):
        try:
            time.sleep(5)
        except Exception:  # noqa: BLE001
            continue


def test_a_stop_before_training_ends_the_process_at_once(watch, tmp_path):
    Channel(tmp_path, 1).request_stop()
    assert watch.endings.get(timeout=5).outcome == "Stopped"


def test_the_hook_interrupts_a_reward_even_while_ray_does_not_answer(watch, tmp_path):
    watch.lookout.look.side_effect = ConnectionError
    watch.advance("scoring")
    time.sleep(0.3)
    with subprocess.Popen(Door(tmp_path).hook()) as hook:
        with pytest.raises(Interrupted), watch.interruptible():
            stubborn_reward()
        assert (watch.stopping, hook.poll(), watch.lookout.look.called) == (True, None, True)
        hook.kill()


def test_progress_is_no_stall_and_a_loop_that_gives_way_may_still_save(watch, tmp_path):
    for _ in range(15):
        watch.advance("scoring")
        time.sleep(0.1)
    watch.check()
    with pytest.raises(Interrupted), watch.interruptible():
        stubborn_reward()
    assert (watch.stall.cause, watch.endings.empty()) == ("Stalled", True)
    stacks = (tmp_path / "logs/attempt-1-stacks.txt").read_text()
    assert ("in stubborn_reward" in stacks, stacks.endswith("ranks")) == (True, True)


def test_a_loop_that_does_not_give_way_is_ended(watch):
    watch.advance("learning")
    assert watch.endings.get(timeout=15).message.startswith("No progress for 1 s while learning")
