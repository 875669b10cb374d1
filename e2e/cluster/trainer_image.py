"""Implements `make images`, which builds the operator's and the CPU trainer's images, and trains in them."""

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
        offline = isinstance(provider, providers.NamespaceProvider)
        addons.install_chart(images.released("operator").reference, trainer.reference, offline=offline, mounted=False)
        node_selector = json.dumps({"kubernetes.io/hostname": node})
        settings = [f"cluster.{role}.nodeSelector={node_selector}" for role in ("head", "trainer")]
        demo.require_learning(demo.train_on_cluster("training.backend=megatron", *settings))
    finally:
        if was_up:
            lifecycle.up()  # This restores the chart's usual images.
        else:
            lifecycle.down()
    announce(f"The quickstart learned with Megatron and vLLM in {trainer.reference}")
