"""`make images`: builds the operator's image and the CPU trainer's, and trains the quickstart in them."""

import json

from e2e.cluster import addons, demo, images, lifecycle, providers
from e2e.cluster.shell import announce, kubectl


def build_and_train() -> None:
    was_up = lifecycle.running()
    lifecycle.up()
    provider = providers.current()
    trainer = images.released("trainer-cpu")
    assert provider, "the cluster is up"
    node = kubectl("get", "nodes", "--output=name").split()[0].removeprefix("node/")
    try:
        provider.load(trainer, only=node)  # Each node would keep two copies of 10 GB.
        offline = isinstance(provider, providers.Namespaces)
        addons.chart(images.released("operator").reference, trainer.reference, offline=offline, mounted=False)
        there = json.dumps({"kubernetes.io/hostname": node})
        settings = [f"cluster.{role}.nodeSelector={there}" for role in ("head", "trainer")]
        demo.judge(demo.train_on_cluster("training.backend=megatron", *settings))
    finally:
        (lifecycle.up if was_up else lifecycle.down)()
    announce(f"The quickstart learned with Megatron and vLLM in {trainer.reference}")
