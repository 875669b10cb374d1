"""Moves weights: from training workers to engines, to exported files, and between a device and the host.

A weight always goes by its name in the model's Hugging Face files, whichever backend or engine holds it. A weight sync,
which the driver leads from `actors/weight_sync.py`, takes these steps for each bucket of weights:

    training workers                                     each worker of an engine
    `shards` ──> `sender` ──> broadcast group ─────────> `receiver` ──> the engine's model
                 assembles    or shared memory           `WeightReceiver.receive`
                 the bucket   or a file

With `patches`, a bucket carries only what has changed.
The engine's side of it begins at `Engine.update_weights`; see `engines/__init__.py`.
`host_buffer` and `offloading` free a device for whatever shares it.
"""
