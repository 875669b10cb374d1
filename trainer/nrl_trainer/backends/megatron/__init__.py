"""The Megatron-Core backend. It begins at `backend.MegatronBackend`.

`models/megatron/` describes a model of each family. From that, `model` builds this rank's part of it, with the settings
of `transformer_config` and the modules of `layer_specs`. Some of those are our own: `layers`, `latent_attention` and
`delta_net`. `mapping` finds the Hugging Face weights within the parameters. `frozen_weights` has those that are not
trained, and `lora` the adapters.
"""
