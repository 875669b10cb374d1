"""A module for each model family that Megatron trains. `registry` finds them, so no list names them.

Each has `MODEL_TYPES`, and a function `describe` that takes a transformers config of one of those types. It returns a
`ModelDescription`, or raises `UnsupportedModel`.
"""
