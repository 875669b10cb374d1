"""The layers of a worker's model that vLLM holds in FP8, and that an update must therefore quantize again.

vLLM's layerwise reload collects a layer's bfloat16 weights. Once all have come, it quantizes them into the memory that
the layer's kernels and CUDA graphs already use. Only these layers take that way, and all others are updated in place.
"""

from typing import Any

from vllm.model_executor.model_loader.reload import layerwise


class Fp8Layers:
    """Takes a model's quantized layers through an update. It is false if there are none."""

    def __init__(self, model: Any) -> None:
        self._layers = {name: module for name, module in model.named_modules() if _is_quantized_on_load(module)}

    def __bool__(self) -> bool:
        return bool(self._layers)

    def owns(self, parameter_name: str) -> bool:
        return parameter_name.rpartition(".")[0] in self._layers

    def start_update(self) -> None:
        for layer in self._layers.values():
            # What an unfinished update has left would count towards this one, and complete the layer too early.
            progress = layerwise.get_layerwise_info(layer)
            progress.loaded_weights.clear()
            progress.load_numel = 0
            layerwise.initialize_layerwise_reload(layer)

    def finish_update(self, model_config: Any) -> None:
        """Raises unless each layer has had all its weights. vLLM would keep old ones, or quantize unwritten memory."""
        for name, layer in self._layers.items():
            if layerwise.get_layerwise_info(layer).can_load():
                raise RuntimeError(f"the weight update missed some weights of the engine's FP8 layer {name}")
        for layer in self._layers.values():
            layerwise.finalize_layerwise_reload(layer, model_config)


def _is_quantized_on_load(module: Any) -> bool:
    has_own_parameters = bool(list(module.parameters(recurse=False)))
    return has_own_parameters and getattr(getattr(module, "quant_method", None), "uses_meta_device", False)
