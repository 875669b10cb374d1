"""The driver's side of checkpoints: when they are saved, which one an attempt resumes from, and the final export.

`checkpointer` begins a save. Each train worker then writes its shards (`backends/checkpoint.py`), and the first one
commits the checkpoint with `CheckpointStore.commit` in `nrl_api/storage/checkpoints.py`.
"""
