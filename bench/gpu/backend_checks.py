"""A rank's whole life on one backend, held against float32 transformers on the CPU.

It builds, reads log-probs, trains, offloads, fills the sync's buckets, saves, loads and exports. Each metric is a gap.
"""

import tempfile
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from bench.gpu.errors import CheckFailedError
from nrl_trainer import failures
from nrl_trainer.actors.calls import gather
from nrl_trainer.algorithms.objectives import ValueObjective
from nrl_trainer.backends.protocol import CheckpointContents
from nrl_trainer.devices import DTYPES, Precision, hide_gpu_kernels
from tests.support.trainer import batches, model_types, models, naive, probes
from tests.support.trainer.world import World, local_ray

Gaps = Iterator[tuple[str, float]]


@dataclass(frozen=True)
class Case:
    """A model and the settings to train it with."""

    model: str  # One of the tests' tiny models.
    lora: bool = False
    critic: bool = False
    recompute: bool = False
    offload: bool = False
    is_fsdp_only: bool = False  # The model is then one of the table of types.


CASES = {
    "dense": Case("qwen2"),
    "tied-recomputed": Case("qwen3", recompute=True),
    "moe": Case("qwen3_moe"),
    "critic": Case("llama", critic=True),
    "critic-offloaded": Case("llama", critic=True, offload=True),
    "sliding-window": Case("mistral"),
    "lora": Case("qwen3", lora=True),
    "latent-attention": Case("deepseek_v3"),
    "delta-net": Case("qwen3_5_text"),
    "sinks": Case("gpt_oss-usual-limit"),
    "short-convolution": Case("lfm2", is_fsdp_only=True),
    "soft-cap": Case("gemma2", is_fsdp_only=True),
    "unpacked": Case("falcon", is_fsdp_only=True),
}
_WITH_EXPERTS = ("moe", "latent-attention", "sinks")
_LR = 1e-3
# The largest gap that passes, in float32 and in bfloat16. Those of log-probs and values are means over tokens.
_LIMITS = {
    "logprobs": (1e-4, 0.05),
    "gradient": (1e-3, 0.05),  # Its distance from the CPU's, as a share of that one's norm.
    "gradNorm": (1e-3, 0.05),
    "reference": (1e-4, 0.05),
    "values": (1e-4, 0.02),
    "offload": (1e-6, 1e-6),
    "export": (1e-4, 0.05),
    "buckets": (0, 0),
    "load": (0, 0),
    "resumedStep": (1e-4, 1e-2),  # A GPU's backward pass adds in no fixed order.
}
_MOE_GRADIENT_LIMIT = 0.25  # In bfloat16, rounding can send a token to another expert.
_DELTA_NET_GRADIENT_LIMIT = 0.1  # In bfloat16. Its gradient is about 0.05 off on a CPU too.
_MIN_UPDATE = 0.1  # How far training must move the log-probs, or stale weights would pass the checks.


def measure(folder: Path, *, tiny: bool, backend: str, dtype: Precision, only: str | None = None) -> dict[str, Any]:
    """Checks all cases, or `only` that one. A case that fails does not stop the others. The models are always tiny."""
    hide_gpu_kernels()  # This process computes the expected values, on the CPU.
    cases: dict[str, dict[str, Any]] = {}
    problems = []
    with tempfile.TemporaryDirectory(dir=folder) as scratch, local_ray():
        world = World()
        for name, case in CASES.items():
            if only not in (None, name) or (backend != "fsdp" and case.is_fsdp_only):
                continue
            gaps = cases.setdefault(name, {})
            try:
                for metric, gap in _RankLifecycle(world, Path(scratch, name), case, backend, dtype).gaps():
                    gaps[metric] = gap
                    problems += [f"{name}: {problem}" for problem in _problems(metric, gap, name, dtype)]
            except Exception as error:  # noqa: BLE001 - it is the case's outcome
                gaps["traceback"] = traceback.format_exc()
                problems.append(f"{name}: {failures.describe(error).message}")
                world.release()  # After an error of CUDA, its process is of no more use.
            print(name, gaps)
    if problems:
        raise CheckFailedError(problems, {"cases": cases})
    worst = {metric: max(gaps.get(metric, 0.0) for gaps in cases.values()) for metric in ("logprobs", "gradient")}
    return worst | {"cases": cases}


def _problems(metric: str, gap: float, case: str, dtype: Precision) -> list[str]:
    if metric in ("update", "criticUpdate"):
        return [] if gap >= _MIN_UPDATE else [f"{metric} is {gap:.3g}, under {_MIN_UPDATE}"]
    limit = _LIMITS[metric][dtype == "bfloat16"]
    if case in _WITH_EXPERTS and (metric, dtype) == ("gradient", "bfloat16"):
        limit = _MOE_GRADIENT_LIMIT
    if (case, metric, dtype) == ("delta-net", "gradient", "bfloat16"):
        limit = _DELTA_NET_GRADIENT_LIMIT
    return [] if gap <= limit else [f"{metric} is {gap:.3g}, over {limit}"]


def _is_router_bias(name: str) -> bool:
    """Whether it is the bias of a sigmoid router, which has no gradient and stays in float32."""
    return name.endswith("e_score_correction_bias")


class _RankLifecycle:
    """Takes one rank through the stages of a run, and yields each stage's gaps."""

    def __init__(self, world: Any, folder: Path, case: Case, backend: str, dtype: Precision) -> None:
        self._world = world
        self._folder = folder
        self._case = case
        self._backend = backend
        self._dtype = dtype
        self._model = (model_types if case.is_fsdp_only else models).build(folder, case.model)
        self._groups = batches.groups()
        self._batch = batches.samples(self._groups)
        self._trainer = self._start()

    def gaps(self) -> Gaps:
        initial = self._cpu_logprobs(self._model)
        yield "logprobs", _mean_gap(self._compute_logprobs("policy"), initial)
        yield from self._train()
        yield "reference", _mean_gap(self._compute_logprobs("reference"), initial)
        trained = self._compute_logprobs("policy")
        yield "update", _mean_gap(trained, initial)
        if self._case.critic:
            yield from self._train_critic()
        self._offload(weights=True)
        yield "offload", _mean_gap(self._compute_logprobs("policy"), trained)
        yield from self._export_and_sync(trained)
        yield from self._resume()

    def _start(self) -> Any:
        case = self._case
        return self._world.trainer(
            self._model,
            backend=self._backend,
            model={"dtype": self._dtype, "lora": {"rank": 4} if case.lora else None},
            algorithm={"name": "ppo" if case.critic else "grpo", "kl": {"coefficient": 0.01}},
            training={
                "learningRate": 10 * _LR if case.lora else _LR,
                "recomputeActivations": case.recompute,
                "offload": case.offload,
                "maxTokensPerDevice": 64,  # Several micro-batches.
            },
        )

    def _train(self) -> Gaps:
        """Checks the first gradient, and trains on. The reference is still the policy, so the KL term adds nothing."""
        if not self._case.lora:  # The CPU's model has no adapter.
            _, expected = naive.loss_and_gradients(self._model, self._groups, batches.TEMPERATURE)
            self._trainer.backward(self._with_reference(), probes.backward_in_slices)
            gradients = self._trainer.whole("grad")
            difference = {name: gradients[name] - expected[name] for name in expected if not _is_router_bias(name)}
            yield "gradient", naive.norm(difference) / naive.norm(expected)
            self._trainer = self._start()
            yield "gradNorm", abs(self._step() / naive.norm(expected) - 1)
        for _ in range(3):
            self._offload(weights=True)
            self._step()

    def _train_critic(self) -> Gaps:
        before = self._compute_logprobs("critic")
        values = self._trainer.train_group.compute_logprobs([weighted.sample for weighted in self._batch], "critic")
        batch = [
            replace(weighted, old_values=old_values, returns=[1.0] * len(old_values))
            for weighted, old_values in zip(self._batch, values, strict=True)
        ]
        for _ in range(3):
            self._trainer.train_group.train_step(batch, ValueObjective(clip=10), 3 * _LR, role="critic")
        after = self._compute_logprobs("critic")
        yield "criticUpdate", _mean_gap(after, before)
        if not self._case.offload:  # Or its weights are not where the ranks report them.
            yield "values", _mean_gap(after, self._cpu_values())

    def _export_and_sync(self, trained: torch.Tensor) -> Gaps:
        """The export must give the trained log-probs on the CPU, and the buckets must hold its weights or adapter."""
        exported = self._folder / "export"
        buckets = self._folder / "buckets"
        exported.mkdir()
        self._offload(weights=True)
        self._trainer.train_group.export(exported)
        (exported / "config.json").write_bytes((self._model / "config.json").read_bytes())
        yield "export", _mean_gap(self._cpu_logprobs(exported), trained)

        (rank,) = self._trainer.train_group.workers
        self._offload(weights=False)
        (plan,) = gather([rank.buckets.remote()])
        gather([rank.begin_sync.remote(False)])
        gather(rank.write_bucket.remote(index, buckets / f"{index}.safetensors") for index in range(len(plan)))
        gather([rank.end_sync.remote()])
        sent = exported / "adapter" if self._trainer.train_group.config.sends_adapter else exported
        expected = {
            name: weight if _is_router_bias(name) else weight.to(DTYPES[self._dtype])
            for name, weight in naive.stored(sent).items()
        }
        yield "buckets", _largest_gap(naive.stored(buckets), expected)

    def _resume(self) -> Gaps:
        updates = 3 if self._case.lora else 4
        contents = CheckpointContents(updates=updates, critic_updates=3 if self._case.critic else None, reference=True)
        checkpoint = self._folder / "checkpoint"
        checkpoint.mkdir()
        saved = self._state()
        self._offload(weights=True)
        self._trainer.train_group.begin_save(checkpoint, contents, len, copy=True)
        self._step()  # While it is written.
        if error := self._trainer.train_group.save_result(wait=True).error:
            raise OSError(f"the checkpoint was not written: {error}")
        uninterrupted = self._compute_logprobs("policy")

        self._trainer = self._start()
        self._trainer.train_group.load(checkpoint, contents)
        yield "load", _largest_gap(self._state(), saved)
        self._step()
        yield "resumedStep", _mean_gap(self._compute_logprobs("policy"), uninterrupted)

    def _state(self) -> dict[str, torch.Tensor]:
        self._offload(weights=False)
        weights: dict[str, torch.Tensor] = self._trainer.whole()
        return weights | ({"values": self._compute_logprobs("critic")} if self._case.critic else {})

    def _with_reference(self) -> list[Any]:
        references = self._trainer.train_group.compute_logprobs(
            [weighted.sample for weighted in self._batch], "reference"
        )
        return [
            replace(weighted, ref_logprobs=logprobs) for weighted, logprobs in zip(self._batch, references, strict=True)
        ]

    def _step(self) -> float:
        """Returns the gradient's norm."""
        return float(self._trainer.learn(self._with_reference()).grad_norm)

    def _offload(self, *, weights: bool) -> None:
        gather(rank.offload.remote(weights=weights) for rank in self._trainer.train_group.workers)

    def _compute_logprobs(self, role: str) -> torch.Tensor:
        return torch.tensor(
            list(
                chain(*self._trainer.train_group.compute_logprobs([weighted.sample for weighted in self._batch], role))
            )
        )

    @torch.no_grad()
    def _cpu_logprobs(self, folder: Path) -> torch.Tensor:
        model = naive.load(folder)
        samples = [weighted.sample for weighted in self._batch]
        return torch.cat(
            [naive.logprobs(model, sample.prompt, sample.completion.tokens, batches.TEMPERATURE) for sample in samples]
        )

    @torch.no_grad()
    def _cpu_values(self) -> torch.Tensor:
        """The values that the critic's current weights give. A token's comes from the position before it."""
        weights = self._trainer.whole(which="critic")
        model = naive.load(self._model)
        head = weights.pop("score.weight")
        model.load_state_dict(weights, strict=False)  # A critic has no output layer.
        values = []
        for weighted in self._batch:
            prompt = weighted.sample.prompt
            completion = weighted.sample.completion.tokens
            hidden = model.model(torch.tensor([[*prompt, *completion]])).last_hidden_state
            values.append(hidden[0, len(prompt) - 1 : -1] @ head[0])
        return torch.cat(values)


def _mean_gap(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return (actual - expected).abs().mean().item()


def _largest_gap(actual: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> float:
    gaps = [(actual[name].float() - expected[name].float()).abs().max() for name in actual | expected]
    return torch.stack(gaps).max().item()
