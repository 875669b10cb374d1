from nrl_api.channel import Channel
from nrl_api.events import Advanced, Doing, Ended
from nrl_api.status import Progress


def test_events_add_up_to_a_summary(tmp_path):
    trainer, watcher = Channel(tmp_path), Channel(tmp_path)
    assert watcher.summary().message is None
    trainer.send(Advanced(progress=Progress(step=2, total_steps=5)))
    assert watcher.summary().message == "Training: 2 of 5 steps done"
    trainer.send(Ended(outcome="Failed", message="no"))
    summary = watcher.summary()
    assert (summary.progress.step, summary.outcome, summary.message) == (2, "Failed", "no")
    assert Channel(tmp_path).summary() == summary


def test_half_a_line_waits_and_an_unknown_event_is_passed_over(tmp_path):
    watcher, line = Channel(tmp_path), Doing(message="hello").model_dump_json() + "\n"
    with (tmp_path / "events.jsonl").open("w", buffering=1) as file:
        file.write('{"kind": "new"}\n' + line[:9])
        assert watcher.summary().message is None
        file.write(line[9:])
        assert watcher.summary().message == "hello"
