"""The parity tests that need Transformer Engine, which a run without GPUs skips."""

import pytest

from tests.integration.trainer.test_megatron import test_transformer_engines_attention_and_context_parallelism  # noqa: F401

pytestmark = pytest.mark.slow
