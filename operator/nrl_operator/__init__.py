"""The operator, which turns each RLRun into a RayCluster and a Ray job, and keeps it going through failures.

    controller/   One reconcile: observe, decide, write the status, act. Begin with its docstring.
    policy/       The decisions, as pure functions. Retries are decided in policy/retry.py.
    manifests/    Pure builders of the RayCluster and of a run's other objects.
    kube/         The API client, leader election and the work queue.

The same image holds two more programs:

    reporter/     The sidecar of each head pod, which tells the operator how the job is doing.
    transfer/     What the plugin runs in a pod to read and write a run's storage.
"""
