"""Chooses the fastest path on which a model gives the outputs of its own forward pass.

Each path, from the fastest on, runs two made-up samples. The second is held against the model's own pass over it alone.
"""

import io
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from nrl_api.errors import UserError, one_line
from nrl_trainer.backends.fsdp.packed_model import ForwardPath, PackedModel
from nrl_trainer.backends.protocol import BackendConfig, Packing
from nrl_trainer.devices import device
from nrl_trainer.models import architecture
from nrl_trainer.samples import Completion, Sample

_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.5}
# What a model's code raises when it is called in a way that it was not written for.
_MISUSE_ERRORS = (TypeError, ValueError, AttributeError, LookupError, RuntimeError)
_DEVICE_ERRORS = (torch.OutOfMemoryError, torch.AcceleratorError, dist.DistError)


@torch.no_grad()
def choose_path(model: PackedModel, config: BackendConfig) -> tuple[ForwardPath, str | None]:
    """Returns the path, and why the next faster packing was not chosen. All ranks call this together."""
    reason = None
    for path in _candidates(config):
        problem = _obstacle(model, config, path) or _trial_problem(model, config, path)
        if not problem:
            return path, reason
        if path.packing is not Packing.NONE:
            reason = problem
    field = "spec.training.parallelism.context" if config.training.parallelism.context > 1 else "spec.model.name"
    causes = "; and ".join(dict.fromkeys(filter(None, (reason, problem))))
    raise UserError(f"{field}: {model.lm.config.model_type} cannot be trained, since {causes}")


def _candidates(config: BackendConfig) -> Iterator[ForwardPath]:
    for packing in sorted(Packing, reverse=True):
        if packing <= config.packing:
            yield ForwardPath(packing)
    if not config.is_critic:
        yield ForwardPath(Packing.NONE, own_logits=True)


def _obstacle(model: PackedModel, config: BackendConfig, path: ForwardPath) -> str | None:
    """Returns what rules the path out without a trial, if anything does."""
    splits_samples = config.training.parallelism.context > 1
    if path.packing is Packing.NONE:
        if splits_samples:
            return "context parallelism needs packed samples"
        return "images need packed samples" if model.vision_inputs else None
    if model.packed_layers.has_recurrent_layers and (splits_samples or path.packing is Packing.SHARED_PROMPTS):
        return "its recurrent layers need each sample whole"
    return architecture.packing_obstacle(model.lm)


def _trial_problem(model: PackedModel, config: BackendConfig, path: ForwardPath) -> str | None:
    """Returns how the path fails on the made-up samples, or None if it is exact."""
    try:
        gap = _gap(model, config, path, with_image=False)
        if model.vision_inputs:
            gap = gap.maximum(_gap(model, config, path, with_image=True))
    except _DEVICE_ERRORS:
        raise
    except _MISUSE_ERRORS as error:
        return one_line(str(error), 200)
    gap = gap.nan_to_num(torch.inf)
    dist.all_reduce(gap, dist.ReduceOp.MAX)  # Rounding must not lead the ranks to different paths.
    if gap.item() <= _TOLERANCE[config.precision]:
        return None
    arrangement = "padded" if path.packing is Packing.NONE else "packed"
    compared = "hidden states" if config.is_critic else "log-probs"
    return f"the {compared} of a {arrangement} sample differ from the model's own by {gap.item():.2g}"


def _gap(model: PackedModel, config: BackendConfig, path: ForwardPath, *, with_image: bool) -> Tensor:
    """Measures how far the second sample's outputs on the path are from the model's own."""
    # The second sample is the shorter one, so that it is padded where it is not packed.
    samples = [Sample([3], Completion(list(range(4, 15)), [])), Sample([20], Completion(list(range(21, 28)), []))]
    if path.packing is Packing.SHARED_PROMPTS:
        samples = [replace(sample, prompt=[11, 12, 13, 14]) for sample in samples]
    vision_inputs = replace(model.vision_inputs, fewest_tokens=True) if model.vision_inputs else None
    own_inputs: dict[str, Tensor] = {}
    if vision_inputs and with_image:
        image = _test_image()
        image_tokens, own_inputs = vision_inputs.process(image)
        samples = [
            Sample([*sample.prompt, *image_tokens, *sample.prompt], sample.completion, (image,)) for sample in samples
        ]
    hidden, targets = model.hidden_states(samples, path, None, vision_inputs)

    second = samples[1]
    count = len(second.completion.tokens)
    tokens = torch.tensor([[*second.prompt, *second.completion.tokens]])
    own_inputs["input_ids"] = tokens
    if vision_inputs and with_image and (mask_argument := vision_inputs.family.mask_argument):
        own_inputs[mask_argument] = (tokens == model.lm.config.image_token_id).int()
    own_inputs = {name: tensor.to(device(config.gpu)) for name, tensor in own_inputs.items()}
    expected = model.run_own_forward(own_inputs, logits=not config.is_critic)[0, -count - 1 : -1].float()
    gap: Tensor
    if config.is_critic:  # Its head may be all zeros, which would hide any difference.
        gap = (hidden[-count:] - expected).norm() / expected.norm()
    else:
        expected_logprobs = expected.log_softmax(-1).gather(1, targets.tokens[-count:, None])
        gap = (model.outputs(hidden, targets, path)[-count:, :1] - expected_logprobs).abs().mean()
    return gap


def _test_image() -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.radial_gradient("L").resize((96, 64)).save(file, "PNG")
    return file.getvalue()
