"""Three steps beside those of TRL's own trainers. For SFT and DPO, each side tokenizes the rows itself."""

import pytest
import torch
from datasets import Dataset

from nrl_trainer.experience import Episode, Group, Prompt
from nrl_trainer.samples import Completion, Sample
from tests.support.common import tiny_tokenizer, write_rows
from tests.support.trainer.batches import TEMPERATURE
from tests.support.trainer.rows import DPO, SFT, assistant, data_sets, user
from tests.support.trainer.world import needs

STEPS = 3
PROMPTS = [[user(text)] for text in ("1+1?", "name a colour", "what is 12+30?", "hi")]
CHOSEN = [[assistant(text)] for text in ("2", "it could be red", "42.", "hello there")]
REJECTED = [[assistant(text)] for text in ("three", "no", "it is 1230 or so", "go")]


def trl_steps(kind, path, folder, rows, more=None, **settings):
    needs("trl")
    import trl

    config = getattr(trl, f"{kind}Config")(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": torch.float32},
        max_steps=STEPS,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **{"per_device_train_batch_size": len(rows)} | settings,
    )
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.unk_token
    tokenizer.padding_side = "left" if kind == "GRPO" else "right"
    given = {"args": config, "train_dataset": Dataset.from_list(rows), "processing_class": tokenizer} | (more or {})
    trainer = getattr(trl, f"{kind}Trainer")(str(path), **given)
    trainer.train()
    return [
        pytest.approx([row["loss"], row["grad_norm"]], rel=1e-3, abs=1e-5) for row in trainer.state.log_history[:-1]
    ]


def our_steps(trainer, batches):
    rows = [trainer.step(*batch) for batch in batches]
    assert len({row["gradNorm"] for row in rows}) == STEPS
    return [[row["loss"], row["gradNorm"]] for row in rows]


@pytest.mark.slow
def test_sft(world, model, tmp_path):
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in zip(PROMPTS, CHOSEN, strict=True)]
    examples = data_sets(write_rows(tmp_path / "rows.jsonl", rows), SFT).examples.take(0, len(rows))
    ours = our_steps(world.trainer(model("llama"), 2, **SFT), [([], examples)] * STEPS)
    assert ours == trl_steps("SFT", model("llama"), tmp_path, rows)


@pytest.mark.slow
def test_dpo(world, model, tmp_path):
    columns = zip(PROMPTS, CHOSEN, REJECTED, strict=True)
    rows = [dict(zip(("prompt", "chosen", "rejected"), texts, strict=True)) for texts in columns]
    examples = data_sets(write_rows(tmp_path / "rows.jsonl", rows), DPO).examples.take(0, len(rows))
    ours = our_steps(world.trainer(model("llama"), 2, **DPO), [([], examples)] * STEPS)
    assert ours == trl_steps("DPO", model("llama"), tmp_path, rows, beta=0.1)


@pytest.mark.slow
def test_grpo(world, model, tmp_path):
    """We learn from the replies that TRL has drawn."""
    batches = []

    def reward(prompts, completion_ids, **_):
        rewards = [sum(tokens) % 7 / 7 for tokens in completion_ids]
        groups = {}
        for messages, tokens, score in zip(prompts, completion_ids, rewards, strict=True):
            prompt = tiny_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            sample = Sample(prompt, Completion(tokens, [0.0] * len(tokens), temperature=TEMPERATURE))
            group = groups.setdefault(tuple(prompt), Group(Prompt("", messages, prompt, {}), []))
            group.episodes.append(Episode((sample,), "", reward=score))
        batches.append((list(groups.values()), []))
        return rewards

    theirs = trl_steps(
        "GRPO",
        model("llama"),
        tmp_path,
        [{"prompt": prompt} for prompt in PROMPTS],
        {"reward_funcs": reward},
        per_device_train_batch_size=16,
        num_generations=4,
        max_completion_length=12,
        temperature=TEMPERATURE,
        beta=0.5,
        use_bias_correction_kl=False,  # TRL's default departs from the paper here.
    )
    trainer = world.trainer(model("llama"), 2, algorithm={"groupSize": 4, "kl": {"coefficient": 0.5}})
    assert our_steps(trainer, batches) == theirs
