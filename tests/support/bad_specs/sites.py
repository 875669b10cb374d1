"""Bad specs that concern queues, topology and services; and profiles."""

SANDBOX = {"name": "sandbox", "image": "sandbox", "port": 80}
BAD_SPECS = [
    ({"queue": "a b"}, "spec.queue", "a label value"),
    ({"queue": ""}, "spec.queue", "at least 1"),
    ({"fsGroup": 0}, "spec.fsGroup", "greater than or equal to 1"),
    ({"profile": "H100"}, "spec.profile", "lower-case"),
    (
        {"cluster": {"trainer": {"replicas": 6}, "topology": {"segment": 4}}},
        "spec.cluster.topology.segment",
        "1, 2, 3 or 6",
    ),
    ({"cluster": {"topology": {"key": "a b"}}}, "spec.cluster.topology.key", "a label's key"),
    ({"cluster": {"computeDomain": True}}, "spec.cluster.computeDomain", "needs pods with GPUs"),
    ({"sandbox": {"folders": ["/app", "/usr"]}}, "spec.sandbox.folders", "would hide files that a sandbox needs"),
    ({"services": [SANDBOX, SANDBOX]}, "spec.services", "given 2 times"),
    ({"services": [SANDBOX | {"port": 0}]}, "spec.services[0].port", "greater than or equal to 1"),
    ({"services": [SANDBOX | {"name": "a" * 21}]}, "spec.services[0].name", "at most 20"),
]
BAD_PROFILES = [
    ({"rdma": {"ipcLock": True}}, "spec.rdma.ipcLock", "set LimitMEMLOCK=infinity"),
    ({"env": [{"name": "HF_TOKEN", "value": "x"}]}, "spec.env", "needs valueFrom"),
    ({"mirrors": {"python": "https://me:word@index.example/simple"}}, "spec.mirrors.python", "no user or password"),
    ({"user": {"uid": 0, "gid": 0}}, "spec.user.uid", "greater than or equal to 1"),
    ({"user": {"uid": 5, "gid": 5}, "assignedUser": True}, "spec.assignedUser", "keep one of them"),
    ({"gpuTypeLabel": "a b"}, "spec.gpuTypeLabel", "a label's key"),
    ({"scheduler": "kueu"}, "spec.scheduler", "did you mean kueue?"),
    ({"nodeselector": {}}, "spec.nodeselector", "did you mean nodeSelector?"),
]


def profile(name="site", **spec):
    return {"apiVersion": "nrl.dev/v1alpha1", "kind": "RLProfile", "metadata": {"name": name}, "spec": spec}
