"""What the trainer knows of a model apart from how it is trained or served.

`pretrained` finds and checks a model's files, and `hf_mapping` relates their tensors to a module's parameters. The
other modules each cover one trait: LoRA, images, thinking, FLOPs, and the families that Megatron trains.
"""
