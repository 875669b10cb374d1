"""The run directory, on a disk or in an object store.

`run_directory.py` is the way in. A checkpoint is committed by `CheckpointStore.commit` in `checkpoints.py`.
`ownership.py` keeps nrl from touching files that it did not write, and `fs.py` hides how the two storages differ.
"""
