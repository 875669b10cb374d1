"""Pure builders of the Kubernetes objects that a run becomes. The plugin uses them too.

    objects.py    The RayCluster, the preflight and reader pods, the Secret, and patches to the cluster.
    pods.py       The pod templates, each layered from our defaults, the chart, the profile and the run's spec.
    services.py   The pods of `spec.services`.
    sandboxes.py  The pods of `spec.sandbox`.
    jobs.py       An attempt as a Ray job.

Each other module adds one concern to a template.
"""
