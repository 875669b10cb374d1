"""The trainer: one loop on Ray, over a training backend and rollout engines. Begin with `loop.py`.

__main__, attempt, loop                        The driver process, from its start down to one step.
driver, checkpointing, resuming, rollout       The parts that the loop uses.
preflight, node_checks                         What is checked before a run gets GPUs, and on them.
actors                                         The processes that Ray starts, and the driver's handles on them.
backends, engines, weights                     What runs in those processes.
algorithms, rewards, data, models, hub         The experiment itself.
sandboxes                                      Where code that a model wrote is run.
metrics, monitors, buffers                     What a run writes besides its checkpoints.
serving                                        The programs that serve or export a checkpoint.
"""
