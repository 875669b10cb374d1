"""The loop, for every algorithm. A mode leaves out the verbs that it has no part for."""

from nrl_trainer.driver.run import Run


def train(run: Run) -> None:
    """Goes on until the last step. A stop interrupts the waits for replies and rewards, and learning that is long."""
    clock = run.stopwatch()
    run.evaluate_if_due(clock)
    while run.step < run.inputs.total_steps:
        run.watch.check()
        with run.traced_if_due():
            batch = run.batches.take(run.position, clock)  # Sync, generate and score; or read.
            run.keep(batch, clock)
            metrics = run.learn(batch, clock)
        run.record(batch, metrics | clock.metrics())
        clock = run.stopwatch()
        run.wait_for_save_before_offloading(clock)
        run.evaluate_if_due(clock)
        run.save_if_due(clock)
