"""The peer: TRL's GRPO, with the settings that were fastest on a CPU."""

import sys

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from bench import workload

if __name__ == "__main__":
    config = GRPOConfig(
        output_dir=sys.argv[1],
        use_cpu=True,
        bf16=True,
        gradient_checkpointing=False,
        num_generations=workload.SAMPLES,
        per_device_train_batch_size=workload.SAMPLES,
        gradient_accumulation_steps=workload.PROMPTS,
        max_completion_length=workload.NEW_TOKENS,
        max_steps=workload.STEPS,
        learning_rate=workload.LEARNING_RATE,
        save_strategy="no",
        report_to="none",
    )
    GRPOTrainer(workload.MODEL, workload.reward, config, train_dataset=Dataset.from_list(workload.rows())).train()
