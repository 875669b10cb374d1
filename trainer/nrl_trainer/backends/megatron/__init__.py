"""The Megatron-Core backend. It begins at `backend.MegatronBackend`.

`model` builds the model from a transformers config, with a few `layers` of our own. `weight_rules` and `mapping` say
which Hugging Face weights each of its parameters holds, and import nothing of Megatron. The families that it can train
are in `models/megatron_families.py`.
"""
