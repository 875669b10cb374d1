"""Places ranks and engines on a Ray of three nodes whose GPUs exist only for its scheduler, and prints where."""

import json

import ray
from ray.cluster_utils import Cluster

from nrl_api.names import SEGMENT_RESOURCE, ray_resource
from nrl_api.spec.pods import Workers
from nrl_trainer.actors import placement


class Light:
    """`Worker`, without its imports."""

    def location(self):
        return ray.get_runtime_context().get_node_id(), [str(gpu) for gpu in ray.get_gpu_ids()]


if __name__ == "__main__":
    small = {"object_store_memory": 2**27, "node_ip_address": "127.0.0.1", "include_dashboard": False}
    cluster = Cluster()
    try:
        nodes = [
            cluster.add_node(num_cpus=0, num_gpus=4, resources={ray_resource(role): 4}, **small)
            for role in ("trainer", "trainer", "rollout")
        ]
        ray.init(cluster.address)
        # Ray picks the ids, so the segments are numbered afterwards: against the order of the ids.
        segments = sorted((node.node_id for node in nodes[:2]), reverse=True)
        listed = ray.nodes()
        for node in listed:
            if node["NodeID"] in segments:
                node["Resources"][SEGMENT_RESOURCE] = segments.index(node["NodeID"]) + 1
        ray.nodes = lambda: listed
        ranks = placement.fill_pods(Light, "trainer", Workers(replicas=2, gpus=4), gpus_each=1)
        found = {
            "ranks": ranks,
            "beside": placement.colocate(Light, ranks, gpus_each=2),
            "apart": placement.fill_pods(Light, "rollout", Workers(replicas=1, gpus=4), gpus_each=2),
        }
        where = {
            kind: [(ray.get(each.actor.location.remote())[0], each.gpus) for each in placed]
            for kind, placed in found.items()
        }
        print(json.dumps(where))
    finally:
        ray.shutdown()
        cluster.shutdown()
