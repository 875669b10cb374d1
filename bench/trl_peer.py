"""`python -m bench.trl_peer FOLDER` does the folder's work.json with TRL, under its fastest settings on a CPU."""

import json
import os
import pkgutil
import sys
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback

from bench.work import GROUP_SIZE, MODEL, TrainingWorkload
from nrl_trainer.devices import best_precision

MICRO_BATCH = int(os.environ.get("BENCH_TRL_MICRO_BATCH", 0))  # Set it to look for a better size.


class _StepLogger(TrainerCallback):  # type: ignore[misc]
    def on_log(self, _: Any, state: Any, __: Any, logs: dict[str, float], **___: object) -> None:
        """Prints each step as our own log does."""
        if "loss" in logs:
            print(f"\nStep {state.global_step}/{state.max_steps}: reward {logs.get('reward', 0):.3f}", flush=True)


def _trainer(work: TrainingWorkload, folder: Path) -> Any:
    samples = work.batch_size * (GROUP_SIZE if work.algorithm == "grpo" else 1)
    micro_batch = MICRO_BATCH or {"grpo": 8, "sft": 16, "dpo": 4}[work.algorithm]
    settings = {
        "output_dir": str(folder / "trl"),
        "use_cpu": True,
        "bf16": not work.float32 and best_precision(gpu=False) == "bfloat16",
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": samples // micro_batch,
        "max_steps": work.steps,
        "learning_rate": work.learning_rate,
        "lr_scheduler_type": "constant",
        "seed": work.seed,
        "logging_steps": 1,
        "disable_tqdm": True,
        "save_strategy": "no",
        "report_to": "none",
    }
    common = {"train_dataset": Dataset.from_list(work.rows), "callbacks": [_StepLogger()]}
    if work.algorithm == "sft":
        from trl import SFTConfig, SFTTrainer

        return SFTTrainer(MODEL, args=SFTConfig(**settings), **common)
    if work.algorithm == "dpo":
        from trl import DPOConfig, DPOTrainer

        return DPOTrainer(MODEL, args=DPOConfig(**settings), **common)
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(**settings, num_generations=GROUP_SIZE, max_completion_length=work.new_tokens)
    return GRPOTrainer(MODEL, pkgutil.resolve_name(work.reward), config, **common)


if __name__ == "__main__":
    work_folder = Path(sys.argv[1])
    workload = TrainingWorkload(**json.loads((work_folder / "work.json").read_bytes()))
    _trainer(workload, work_folder).train()
