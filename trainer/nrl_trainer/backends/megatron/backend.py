"""Megatron-Core: a HybridModel under its pipeline schedules, with the distributed optimizer."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor
from torch.optim import Optimizer
from transformers import AutoConfig

from nrl_api.parallelism import Parallelism
from nrl_trainer.backends import adam
from nrl_trainer.backends.megatron import layers, mapping, model
from nrl_trainer.backends.outputs import VALUE_HEAD, of_whole_pack, token_outputs, values
from nrl_trainer.backends.protocol import BackendConfig, Memory, Part, Term
from nrl_trainer.backends.tokens import Tokens
from nrl_trainer.devices import COLLECTIVE_TIMEOUT, DTYPES, device
from nrl_trainer.samples import Sample
from nrl_trainer.weights import files
from nrl_trainer.weights.pieces import Piece


class MegatronBackend:
    def __init__(self, config: BackendConfig) -> None:
        self._config, self._layout, self._device = config, config.training.parallelism, device(config.gpu)
        self._source = AutoConfig.from_pretrained(config.model_path)
        if config.is_critic:  # It joins the policy's groups, and has no use for an output layer of its own.
            self._source.tie_word_embeddings = True
        else:
            _make_groups(self._layout)
        self.share: int = parallel_state.get_data_parallel_rank()
        self.speaks: bool = parallel_state.is_pipeline_last_stage() and not (
            parallel_state.get_tensor_model_parallel_rank() or parallel_state.get_context_parallel_rank()
        )

        self._model = model.build(self._source, config)
        # Without the count of tokens, by which it would divide: our terms are divided already.
        self._model.config.finalize_model_grads_func = lambda chunks, _, **rest: finalize_model_grads(chunks, **rest)
        sharding = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        self._replicated = DistributedDataParallel(self._model.config, sharding, self._model)
        settings = OptimizerConfig(
            lr=config.training.learning_rate,
            weight_decay=0.0,
            use_distributed_optimizer=True,
            bf16=config.precision == "bfloat16",
            params_dtype=DTYPES[config.precision],
        )
        self._optimizer = get_megatron_optimizer(settings, [self._replicated], use_gloo_process_groups=False)
        self._parts = [each for each in self._optimizer.chained_optimizers if not each.is_stub_optimizer]
        self.optimizers: list[Optimizer] = [each.optimizer for each in self._parts]
        self._blocks = {
            parameter: mapping.blocks(self._source, self._position(), name, tuple(parameter.shape))
            for name, parameter in self._model.named_parameters()
        }
        with files.opened(Path(config.model_path)) as weights:
            # A critic's values begin at zero, unless its files are a reward model's.
            weights.fill(
                each for each in self.pieces() if each.name != VALUE_HEAD or weights.holds(each.name, each.whole)
            )
        self.adopt_weights()

    def run(self, packs: Sequence[Sequence[Sample]], term: Term, *, backward: bool, entropy: bool = False) -> None:
        if backward:
            self._replicated.zero_grad_buffer()
            self._optimizer.zero_grad()
        with torch.set_grad_enabled(backward):
            get_forward_backward_func()(
                forward_step_func=partial(self._forward, term, entropy),
                data_iterator=enumerate(packs),
                model=[self._replicated],
                num_microbatches=len(packs),
                seq_length=1,  # Not used: the stages tell each other every pack's length.
                micro_batch_size=1,
                forward_only=not backward,
            )
        if backward:
            self._optimizer.prepare_grads()

    def step(self, learning_rate: float) -> float:
        adam.set_rate(self.optimizers, learning_rate)
        norm = float(self._optimizer.get_grad_norm())
        adam.clip(self.optimizers, norm, self._config.training.max_grad_norm)
        self._optimizer.step_with_ready_grads()
        return norm

    def pieces(self, part: Part = "weight") -> list[Piece]:
        """Of the optimizer's float32 shards, from which the model's own parameters are only copies."""
        found: list[Piece] = []
        for each in self._parts:
            for parameter, (group, order) in each.model_param_group_index_map.items():
                shard = adam.part_of(each.optimizer, each.optimizer.param_groups[group]["params"][order], part)
                start = each._get_model_param_range_map(parameter)["param"].start
                if shard is not None:
                    found += [piece for block in self._blocks[parameter] for piece in block.pieces(shard, start)]
        return found

    def adopt_weights(self) -> None:
        self._optimizer.quantize_and_sync_model_params_from_main_params()

    def memory(self) -> Memory:
        buffers = [*self._replicated.buffers, *self._replicated.expert_parallel_buffers]
        return Memory(
            weights=adam.parameters(self.optimizers),
            state=[*adam.moments(self.optimizers), *(buffer.param_data for buffer in buffers)],
            scratch=[buffer.grad_data for buffer in buffers],
        )

    def _forward(
        self, term: Term, entropy: bool, packs: Iterator[tuple[int, Sequence[Sample]]], module: Any
    ) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor, None]]]:
        each = 2 * self._layout.context if self._layout.context > 1 else 1
        at, pack = next(packs)
        whole = Tokens.of(pack, self._device, each, total=each * self._layout.tensor, share=self._config.shares_prompts)
        tokens = whole.zigzag(parallel_state.get_context_parallel_rank(), self._layout.context)
        head = partial(self._values, tokens) if self._config.is_critic else partial(self._logprobs, tokens, entropy)
        output = module(tokens.inputs[None], None, None, packed_seq_params=layers.Packing(whole), output_processor=head)
        sharing = parallel_state.get_context_parallel_group() if self._layout.context > 1 else None
        return output, lambda own: (term(at, of_whole_pack(own, tokens, sharing)), tokens.learned.sum().int(), None)

    def _values(self, tokens: Tokens, hidden_states: Tensor, **_: object) -> Tensor:
        """Each rank has the whole head, and so the whole gradient."""
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden_states, tensor_parallel_output_grad=False)
        return values(hidden[:, 0], tokens, self._model.score.weight)

    def _logprobs(
        self,
        tokens: Tokens,
        entropy: bool,
        hidden_states: Tensor,
        output_layer: Any,
        output_weight: Tensor | None,
        **_: object,
    ) -> Tensor:
        """Each rank has the logits of its share of the vocabulary, and they are never gathered."""
        weight = output_layer.weight if output_weight is None else output_weight
        real = max(0, self._source.vocab_size - parallel_state.get_tensor_model_parallel_rank() * len(weight))

        def head(hidden: Tensor, targets: Tensor, temperatures: Tensor) -> Tensor:
            logits = torch.nn.functional.linear(hidden, weight).float() / temperatures[:, None]
            logits[:, real:] = -torch.inf
            entropies = _entropies(logits if entropy else logits.detach(), real)  # The next line overwrites them.
            return torch.stack([-tensor_parallel.vocab_parallel_cross_entropy(logits, targets), entropies], 1)

        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden_states)
        return token_outputs(head, hidden[:, 0], tokens, len(weight))

    def _position(self) -> mapping.Position:
        depth, experts = self._source.num_hidden_layers, getattr(self._source, "num_experts", 0)
        return mapping.Position(
            tensor=(parallel_state.get_tensor_model_parallel_rank(), self._layout.tensor),
            expert_tensor=(parallel_state.get_expert_tensor_parallel_rank(), model.expert_tensor(self._layout)),
            first_layer=parallel_state.get_pipeline_model_parallel_rank() * depth // self._layout.pipeline,
            first_expert=parallel_state.get_expert_model_parallel_rank() * experts // self._layout.expert,
        )


def _make_groups(layout: Parallelism) -> None:
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tensor,
        pipeline_model_parallel_size=layout.pipeline,
        context_parallel_size=layout.context,
        expert_model_parallel_size=layout.expert,
        expert_tensor_parallel_size=model.expert_tensor(layout),
        distributed_timeout_minutes=int(COLLECTIVE_TIMEOUT.total_seconds()) // 60,
        create_gloo_process_groups=False,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)  # Nothing is random, but its layers ask for a generator.


def _entropies(logits: Tensor, real: int) -> Tensor:
    """Of a vocabulary that the ranks split. Only the first `real` logits here are of tokens."""
    largest = logits.detach().amax(-1, keepdim=True)
    dist.all_reduce(largest, dist.ReduceOp.MAX, parallel_state.get_tensor_model_parallel_group())
    shifted = logits[:, :real] - largest
    sums = torch.stack([(weights := shifted.exp()).sum(-1), (weights * shifted).sum(-1)])
    total, weighted = tensor_parallel.reduce_from_tensor_model_parallel_region(sums)
    entropies: Tensor = total.log() - weighted / total
    return entropies
