"""vLLM generates in FP8, sleeps, and quantizes new weights. It is held against float32 transformers on the CPU."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.gpu.errors import CheckFailedError
from bench.gpu.runner import SHARED_GPU_ARGUMENTS
from nrl_api.spec.rollout import Rollout
from nrl_trainer.engines.protocol import EngineConfig
from nrl_trainer.engines.vllm.engine import VllmEngine
from nrl_trainer.samples import Completion, Request
from nrl_trainer.weights.buckets import Bucket, plan_buckets
from nrl_trainer.weights.receiver import BucketSource
from nrl_trainer.weights.shared_memory import GpuHandle
from tests.support.common import tiny_model
from tests.support.trainer import naive

# Both are multiples of the gap that rounding to FP8 gives in transformers, for the same weights and tokens.
MAX_GAP = 2
MIN_STALE_GAP = 4  # From the weights before the update, so that a missed update would show.
_SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
_SETTINGS: dict[str, dict[str, Any]] = {
    "qwen2": {},  # Its attention has biases.
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "mlp_only_layers": [0]},
}
_REQUESTS = [Request(list(range(3, 23)), seed) for seed in range(4)]


@dataclass(frozen=True)
class _OwnBuffer(GpuHandle):
    """A buffer of the engine's own process, which CUDA IPC cannot map."""

    def open(self, device: torch.device) -> Tensor:
        buffer: Tensor = self.arguments["buffer"]
        return buffer


def measure(folder: Path, *, tiny: bool, family: str) -> dict[str, Any]:
    scratch = Path(tempfile.mkdtemp(dir=folder))
    pretrained_path = tiny_model(scratch / "pretrained", family, **_SIZES | _SETTINGS[family])
    trained_path = _save_perturbed(pretrained_path, scratch / "trained")
    pretrained = naive.stored(pretrained_path)
    trained = naive.stored(trained_path)
    engine = _start_engine(pretrained_path, tiny=tiny)
    first_parameters = _parameters(engine)
    first_completions = _generate(engine)

    engine.sleep()
    engine.wake("weights")
    _send(engine, trained)
    engine.finish_update(1)
    engine.wake("kv_cache")
    completions = _generate(engine)
    metrics: dict[str, Any] = {
        "firstGap": _logprob_gap(pretrained_path, first_completions),
        "firstRoundingGap": _rounding_gap(pretrained_path, first_completions),
        "gapAfterUpdate": _logprob_gap(trained_path, completions),
        "roundingGapAfterUpdate": _rounding_gap(trained_path, completions),
        "staleGap": _logprob_gap(pretrained_path, completions),
        "fp8Parameters": sorted(name for name, value in first_parameters.items() if value.element_size() == 1),
    }
    problems = [
        f"{gap} is {metrics[gap]:.3g}, over {MAX_GAP} times {rounding_gap}"
        for gap, rounding_gap in (("firstGap", "firstRoundingGap"), ("gapAfterUpdate", "roundingGapAfterUpdate"))
        if not metrics[gap] <= MAX_GAP * metrics[rounding_gap]
    ]
    if not metrics["staleGap"] >= MIN_STALE_GAP * metrics["roundingGapAfterUpdate"]:
        problems.append(f"staleGap is {metrics['staleGap']:.3g}, under {MIN_STALE_GAP} times roundingGapAfterUpdate")
    if not metrics["fp8Parameters"]:
        problems.append("no parameter is in FP8")
    if not _refuses_an_incomplete_update(engine, trained):
        problems.append("an update without a layer's keys was accepted")

    _send(engine, pretrained)
    engine.finish_update(2)
    last_parameters = _parameters(engine)
    for name, first in first_parameters.items():
        if not first.float().equal(last_parameters[name].float()):
            problems.append(f"an update to the pretrained weights gave another {name} than loading them did")
    if problems:
        raise CheckFailedError(problems, metrics)
    return metrics


def _start_engine(path: Path, *, tiny: bool) -> VllmEngine:
    arguments: dict[str, Any] = dict(SHARED_GPU_ARGUMENTS)
    if tiny:  # The simulated GPU has a stand-in for CUTLASS, and none for DeepGEMM.
        arguments |= {"linear_backend": "cutlass", "max_num_batched_tokens": 64, "max_num_seqs": 4}
    config = EngineConfig(
        model_path=str(path),
        precision="bfloat16",
        gpu=True,
        sleeps=True,
        rollout=Rollout.model_validate({"quantization": "fp8", "maxNewTokens": 6, "engineArgs": arguments}),
        max_length=64,
        stop_tokens=[1],
        requests_per_step=len(_REQUESTS),
        group_by_group=False,
    )
    return VllmEngine(config)


def _save_perturbed(path: Path, folder: Path) -> Path:
    """Saves the model as if training had changed every weight."""
    model = naive.load(path)
    for parameter in model.parameters():
        parameter.data += 0.07 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def _send(engine: VllmEngine, weights: dict[str, Tensor]) -> None:
    """Starts an update, and sends each weight by itself through one buffer, so most layers span several buckets."""
    buckets: list[Bucket] = []
    for name, weight in sorted(weights.items()):
        buckets += plan_buckets({name: tuple(weight.shape)}, torch.bfloat16, limit=0)
    buffer = torch.empty(max(bucket.size for bucket in buckets), dtype=torch.uint8, device="cuda")
    engine.start_update()
    for bucket in buckets:
        for name, target in bucket.weights(buffer).items():
            target.copy_(weights[name])
        engine.update_weights([BucketSource(bucket, _OwnBuffer({"buffer": buffer}))])


def _refuses_an_incomplete_update(engine: VllmEngine, weights: dict[str, Tensor]) -> bool:
    """It leaves the update unfinished, with a part of one layer's weights waiting for the rest."""
    _send(engine, {name: weight for name, weight in weights.items() if "layers.0.self_attn.k_proj" not in name})
    try:
        engine.finish_update(2)
    except RuntimeError as error:
        return "layers.0.self_attn.qkv_proj" in str(error)
    return False


def _parameters(engine: VllmEngine) -> dict[str, Tensor]:
    (parameters,) = engine._llm.apply_model(
        lambda model: {name: value.cpu() for name, value in model.named_parameters()}
    )
    return dict(parameters)


def _generate(engine: VllmEngine) -> list[Completion]:
    engine.add_requests({str(index): request for index, request in enumerate(_REQUESTS)})
    completions: dict[str, Completion] = {}
    while len(completions) < len(_REQUESTS):
        completions |= engine.step()
    return [completions[str(index)] for index in range(len(_REQUESTS))]


def _logprob_gap(path: Path, completions: list[Completion]) -> float:
    """The mean distance of the sampled tokens' log-probs from those that the model in `path` gives them."""
    sampled = torch.tensor([logprob for completion in completions for logprob in completion.logprobs])
    return (_logprobs(naive.load(path), completions) - sampled).abs().mean().item()


@torch.no_grad()
def _rounding_gap(path: Path, completions: list[Completion]) -> float:
    """How far transformers' log-probs move when the weights and the inputs of its linear layers are rounded to FP8."""
    model = naive.load(path)
    exact = _logprobs(model, completions)
    for layer in model.get_decoder().modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(_rounded_to_fp8(layer.weight))
            layer.register_forward_pre_hook(lambda _layer, inputs: _rounded_to_fp8(inputs[0]))
    return (_logprobs(model, completions) - exact).abs().mean().item()


def _rounded_to_fp8(values: Tensor) -> Tensor:
    scales = values.abs().amax(dim=-1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    return (values / scales).to(torch.float8_e4m3fn).float() * scales


def _logprobs(model: Any, completions: list[Completion]) -> Tensor:
    pairs = zip(_REQUESTS, completions, strict=True)
    return torch.cat([naive.logprobs(model, request.prompt, completion.tokens, 1.0) for request, completion in pairs])
