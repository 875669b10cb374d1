"""The parity tests that need Transformer Engine. A run without GPUs skips them, or uses Megatron's own layers."""

import pytest

from tests.integration.trainer.test_megatron import test_transformer_engines_attention_and_context_parallelism  # noqa: F401
from tests.integration.trainer.test_megatron_families import test_bfloat16_is_near_transformers  # noqa: F401
from tests.integration.trainer.test_router_replay import test_megatron_replays_with_its_fastest_layers  # noqa: F401

pytestmark = pytest.mark.slow
