"""Brings the whole cluster up, and takes it down."""

from concurrent.futures import ThreadPoolExecutor

from e2e.cluster import addons, images, providers, tools
from e2e.cluster.shell import STATE, announce, kubectl, until


def running() -> bool:
    tools.clients()
    provider = providers.current()
    return bool(provider and provider.running())


def up() -> None:
    """On a cluster that is up already, this brings the operator and the chart up to date."""
    STATE.mkdir(exist_ok=True)
    fresh = not running()
    if fresh:
        down()
    provider = providers.current() or providers.choose()
    operator = images.released("operator")
    trainer = images.thin() if addons.MOUNTS_CHECKOUT else images.released("trainer-cpu")
    with ThreadPoolExecutor() as pool:
        building = pool.submit(tools.kuberay)
        downloading = pool.submit(tools.workspace)
        provider.prepare()
        if fresh:
            announce(f"Starting two nodes ({provider.name})")
            provider.start()
        for image in (operator, trainer):
            provider.load(image)
        kuberay = building.result()
        _ = downloading.result()
    provider.load(images.controller(kuberay))
    until("two nodes", lambda: len(kubectl("get", "nodes", "--output=name").split()) == 2)
    kubectl("wait", "nodes", "--all", "--for=condition=Ready", "--timeout=3m")

    announce("Installing KubeRay and the chart")
    addons.kuberay(kuberay, images.controller(kuberay).reference)
    addons.namespace_for_runs("default")
    addons.chart(operator.reference, trainer.reference, offline=isinstance(provider, providers.Namespaces))


def down() -> None:
    if provider := providers.current():
        provider.stop()
    providers.forget()
