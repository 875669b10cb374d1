"""The vLLM engine. `engine` runs in the engine's own process, and `weight_transfer` and `lora` in each vLLM worker."""
