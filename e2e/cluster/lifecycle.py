"""Brings the whole cluster up, and takes it down."""

from concurrent.futures import ThreadPoolExecutor

from e2e.cluster import addons, images, providers, tools
from e2e.cluster.shell import STATE, announce, kubectl, until


def running() -> bool:
    tools.clients()
    provider = providers.current()
    return bool(provider and provider.running())


def up() -> None:
    """Starts the cluster. If it is up already, this brings the operator and the chart up to date."""
    STATE.mkdir(exist_ok=True)
    is_new = not running()
    if is_new:
        down()
    provider = providers.current() or providers.choose()
    operator = images.released("operator")
    trainer = images.thin() if addons.MOUNTS_CHECKOUT else images.released("trainer-cpu")
    with ThreadPoolExecutor() as pool:
        kuberay_build = pool.submit(tools.kuberay)
        model_download = pool.submit(tools.prepare_workspace)
        provider.prepare()
        if is_new:
            announce(f"Starting two nodes ({provider.name})")
            provider.start()
        for image in (operator, trainer):
            provider.load(image)
        kuberay = kuberay_build.result()
        _ = model_download.result()
    provider.load(images.controller(kuberay))
    until("two nodes", lambda: len(kubectl("get", "nodes", "--output=name").split()) == 2)
    kubectl("wait", "nodes", "--all", "--for=condition=Ready", "--timeout=3m")

    announce("Installing KubeRay and the chart")
    addons.install_kuberay(kuberay, images.controller(kuberay).reference)
    addons.namespace_for_runs("default")
    addons.install_chart(
        operator.reference, trainer.reference, offline=isinstance(provider, providers.NamespaceProvider)
    )


def down() -> None:
    if provider := providers.current():
        provider.stop()
    providers.forget()
