"""GRPO as the paper writes it, a sample at a time, on the stock transformers model. Uses none of the trainer's code."""

import torch


def logprobs(model, prompt, reply, temperature):
    logits = model(torch.tensor([prompt + reply])).logits[0] / temperature
    return torch.stack([logits[len(prompt) - 1 + at].log_softmax(-1)[token] for at, token in enumerate(reply)])


def loss(model, groups, temperature):
    """`groups` holds (prompt, replies, rewards)."""
    terms = []
    for prompt, replies, rewards in groups:
        scores = torch.tensor(rewards, dtype=torch.float64)
        for reply, advantage in zip(replies, (scores - scores.mean()) / (scores.std() + 1e-4), strict=True):
            with torch.no_grad():
                old = logprobs(model, prompt, reply, temperature)
            ratio = (logprobs(model, prompt, reply, temperature) - old).exp()
            terms.append(-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
    return torch.cat(terms).mean()
