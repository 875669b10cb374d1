"""The loop, for every algorithm. A mode leaves out the verbs that it has no part for."""

from nrl_trainer.run import Run
from nrl_trainer.stopwatch import Stopwatch


def train(run: Run) -> None:
    """Goes on until the last step. A stop interrupts the waits for replies and rewards, and never the learning."""
    run.evaluate_if_due()
    while run.step < run.inputs.steps:
        run.watch.check()
        clock = Stopwatch(run.watch, f"step {run.step + 1}")
        batch = run.batches.take(run.position, clock)  # Sync, generate and score; or read.
        run.keep(batch, clock)
        metrics = run.learn(batch, clock)
        run.record(batch, metrics | clock.metrics())
        run.evaluate_if_due()
        run.save_if_due()
