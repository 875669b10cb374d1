"""What the Megatron backend must know of a model. Nothing here imports Megatron, so preflight can use it too.

    a transformers config ──`registry.describe`──> the module of its family ──> a `ModelDescription`

A description has the model's layers and its `weight_rules`. `stages` divides the layers among pipeline stages.
"""
