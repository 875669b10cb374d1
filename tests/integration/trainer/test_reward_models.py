"""A reward model's training on real ranks, beside transformers' sequence classifier."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from nrl_trainer.models import reward_models
from tests.integration.trainer.test_learner import SMALL_PACKS, examples
from tests.support.common import tiny_model
from tests.support.trainer import naive
from tests.support.trainer.models import VOCABULARY
from tests.support.trainer.world import label

pytestmark = [pytest.mark.parity, pytest.mark.slow]
LAYOUTS = [
    ("fsdp", {}, True),
    ("fsdp", {"context": 2}, False),
    ("megatron", {"tensor": 2}, True),
    ("megatron", {"pipeline": 2}, False),
]


@pytest.mark.parametrize(("backend", "layout", "is_tied"), LAYOUTS, ids=label)
def test_the_export_is_a_classifier_with_the_loss_and_the_gradient_of_the_next_step(
    world, tmp_path, backend, layout, is_tied
):
    """The head begins at zero, so only the second step has a gradient for the other weights."""
    folder = tiny_model(tmp_path / "model", vocab_size=VOCABULARY, num_key_value_heads=2, tie_word_embeddings=is_tied)
    algorithm = {"name": "reward-model", "labelSmoothing": 0.1}
    training = SMALL_PACKS | {"learningRate": 0.01}
    trainer = world.trainer(folder, 2, backend, layout, algorithm=algorithm, training=training)
    pairs = examples(5, 2)
    first = trainer.step([], pairs)
    assert [first["accuracy"], first["margin"]] == [0.5, 0]

    export = tmp_path / "export"
    export.mkdir()
    trainer.train_group.export(export)
    reward_models.as_classifier(AutoConfig.from_pretrained(folder), None, ()).save_pretrained(export)
    classifier, report = AutoModelForSequenceClassification.from_pretrained(export, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]

    def score(sample):
        return classifier(torch.tensor([[*sample.prompt, *sample.completion.tokens]])).logits[0, 0]

    margins = torch.stack([score(chosen) - score(rejected) for chosen, rejected in (pair.samples for pair in pairs)])
    loss = -(0.9 * margins.sigmoid().log() + 0.1 * (-margins).sigmoid().log()).mean()
    loss.backward()
    grad_norm = naive.norm({name: weight.grad for name, weight in classifier.named_parameters()})
    second = trainer.step([], pairs)
    expected = [loss.item(), grad_norm, margins.mean().item(), (margins > 0).float().mean().item()]
    assert [second[name] for name in ("loss", "gradNorm", "margin", "accuracy")] == pytest.approx(expected, rel=1e-3)
    assert second["margin"] > 0
