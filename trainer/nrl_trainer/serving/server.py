"""Serves a checkpoint with vLLM's OpenAI API, on the loopback address and behind a key."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from nrl_api.errors import UserError
from nrl_api.protocol.serving import SERVER_PORT, ServeRequest
from nrl_trainer.checkpointing.conversion import write_model
from nrl_trainer.models import model_config, pretrained
from nrl_trainer.models.dimensions import attention_shapes
from nrl_trainer.models.model_config import LoadOptions
from nrl_trainer.serving.held_checkpoint import held_checkpoint
from nrl_trainer.serving.vllm_server import CPU_VARIABLE

_MAX_CPU_TOKENS = 4096
_CPU_SEQUENCES = 4  # The cache has room for so many of the greatest length.
_RECURRENT_STATE_BYTES = 2**30


def serve(request: ServeRequest, api_key: str, port: int = SERVER_PORT) -> NoReturn:
    """Converts the checkpoint, and runs vLLM on it until that fails."""
    with tempfile.TemporaryDirectory(prefix="nrl-") as folder:
        with held_checkpoint(request.run_directory, request.checkpoint) as (run, stored):
            print(f"Converting step {stored.step} of {run.record.name}", flush=True)
            dtype = write_model(run, stored, Path(folder))
        trusts_code = bool(run.model.trust_remote_code)
        # Not every route of vLLM's asks for the key, so only a forwarded port may reach them.
        arguments = ["--host=127.0.0.1", f"--port={port}", f"--served-model-name={request.model_name}"]
        arguments.append(f"--dtype={dtype}")  # By itself vLLM would round float32, and with it most of an adapter.
        if trusts_code:
            arguments.append("--trust-remote-code")
        environment = os.environ | {"VLLM_API_KEY": api_key, "VLLM_NO_USAGE_STATS": "1"}
        if request.gpus:
            arguments.append(f"--tensor-parallel-size={request.gpus}")
        else:
            arguments += _cpu_arguments(model_config.read(folder, LoadOptions(trusts_remote_code=trusts_code)))
            environment[CPU_VARIABLE] = "1"
        command = [sys.executable, "-P", "-m", "nrl_trainer.serving.vllm_server", folder]
        exit_code = subprocess.call([*command, *arguments, *request.vllm_arguments], env=environment)
    raise UserError(f"vLLM's server exited with code {exit_code}; the log says why")


def _cpu_arguments(config: Any) -> list[str]:
    text_config = config.get_text_config()
    attention = attention_shapes(text_config)
    max_tokens = min(pretrained.context_length(config) or _MAX_CPU_TOKENS, _MAX_CPU_TOKENS)
    float32_bytes_per_token = 4 * sum(layer.cache_per_token() for layer in attention)
    cache_bytes = _CPU_SEQUENCES * max_tokens * float32_bytes_per_token
    if len(attention) < text_config.num_hidden_layers:
        cache_bytes += _RECURRENT_STATE_BYTES
    return [
        "--worker-extension-cls=nrl_trainer.engines.vllm.cpu.worker.WorkerExtension",
        "--distributed-executor-backend=uni",
        "--enforce-eager",
        "--block-size=32",
        f"--max-model-len={max_tokens}",
        f"--kv-cache-memory-bytes={cache_bytes}",
        "--gpu-memory-utilization=0.01",  # On a CPU, only the share of memory that must be free at the start.
    ]
