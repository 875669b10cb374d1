"""What the operator, the trainer and the plugin share.

- `spec/`, `status.py`, `rlrun.py` and `rlprofile.py` are the models from which `generate.py` writes the CRDs.
- `schema/` validates them, and turns them into OpenAPI and CEL.
- `protocol/` is what passes between the operator, the reporter and the trainer.
- `storage/` is the run directory. A checkpoint is committed by `CheckpointStore.commit` in `storage/checkpoints.py`.
- `code_delivery/` brings a run's code to its head pod, and `redaction/` keeps secrets out of logs and records.
"""

__version__ = "0.1.0"
