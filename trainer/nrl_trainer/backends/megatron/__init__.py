"""The Megatron-Core backend. `families` and `mapping` do not import Megatron, so the loop can ask them first."""
