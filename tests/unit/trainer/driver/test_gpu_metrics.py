"""`monitors.gpus`, with stand-ins for NVML's readings and for Ray."""

import threading
from unittest import mock

import pytest
from ray.exceptions import RayError

from nrl_trainer.actors import gpu_usage
from nrl_trainer.actors.gpu_usage import GpuSampler, GpuUsage
from nrl_trainer.driver import gpu_metrics
from tests.support.common import spec


def test_a_sampler_gives_each_gpus_mean_utilization_and_highest_memory(monkeypatch):
    failed = threading.Event()
    monkeypatch.setattr(gpu_usage, "_SAMPLE_SECONDS", 0)
    monkeypatch.setattr(gpu_usage.log, "warning", lambda *_: failed.set())
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.utilization", mock.Mock(side_effect=[100, 0, 50, 10, OSError("no NVML")]))
    monkeypatch.setattr("torch.cuda.device_memory_used", mock.Mock(side_effect=[7, 1, 5, 2]))
    sampler = GpuSampler()
    assert failed.wait(10)
    assert sampler.take() == [GpuUsage(0.75, 7), GpuUsage(0.05, 2)]
    assert sampler.take() == []


@pytest.mark.parametrize("rollout_pods", [None, {"gpus": 2}], ids=["colocated", "apart"])
def test_each_kind_of_pod_has_its_metrics_and_a_lost_worker_is_left_out(monkeypatch, rollout_pods):
    monkeypatch.setattr(gpu_metrics, "remote", lambda worker, _: worker)
    monkeypatch.setattr(gpu_metrics, "finished", lambda calls, _: calls)
    monkeypatch.setattr(gpu_metrics, "result_of", lambda worker: worker())
    ranks = [lambda: [GpuUsage(0.5, 3)], lambda: [GpuUsage(1, 4)]]
    rollouts = mock.Mock(engines=[lambda: [GpuUsage(0.25, 9)], mock.Mock(side_effect=RayError)])
    cluster = {"trainer": {"gpus": 2}, "rollout": rollout_pods}
    expected = {"gpu/trainer/utilization": 0.75, "gpu/trainer/memoryBytes": 4}
    if rollout_pods:
        expected |= {"gpu/rollout/utilization": 0.25, "gpu/rollout/memoryBytes": 9}
    assert gpu_metrics.GpuMetrics(spec(cluster=cluster, monitors={"gpus": True}), ranks, rollouts).take() == expected
    assert gpu_metrics.GpuMetrics(spec(cluster=cluster), ranks, rollouts).take() == {}
