"""The plugin's use of reader pods. kubectl and the clock are stand-ins."""

import itertools
from types import SimpleNamespace

import pytest

from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError
from kubectl_nrl.storage import reader_pod
from kubectl_nrl.storage.client import StorageClient
from nrl_api.spec.pods import UNWRITABLE_VOLUME_HINT
from nrl_api.storage.appendable_file import AppendableFile
from nrl_operator.manifests.inputs import Site
from nrl_operator.manifests.merge import merge
from nrl_operator.transfer.__main__ import REFUSED
from tests.support.common import manifest
from tests.support.plugin.stored_runs import StandIn

RUN = merge(manifest(), {"metadata": {"namespace": "ns", "uid": "u"}, "status": {"reader": Site().reader.document()}})
READY = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
GATED = {
    "metadata": {"labels": {"kueue.x-k8s.io/queue-name": "default"}},
    "spec": {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]},
}


class Cluster:
    """Answers each poll of the reader pod with the next state, and refuses every write."""

    def __init__(self, *states):
        self._states = iter(states)

    def json(self, verb, *_, body=None):
        pod = {"metadata": {"name": "reader", "uid": "r"}, "spec": {}}
        return pod if verb == "create" else merge(pod, next(self._states))

    def __call__(self, verb, *_, file=None):
        if verb == "exec":
            raise KubectlError(
                f"[Errno 13] Permission denied: '/workspace/code' command terminated with exit code {REFUSED}"
            )


def test_time_in_a_queue_of_kueue_is_explained_and_does_not_count(monkeypatch, capsys):
    minutes = itertools.count(step=60)
    monkeypatch.setattr(reader_pod, "time", SimpleNamespace(monotonic=lambda: next(minutes), sleep=lambda _: None))
    assert (
        reader_pod.ReaderPod(Cluster(*[GATED] * 20, {}, READY), RUN, writing=False, via_head=False).ensure_ready()
        == "reader"
    )
    assert capsys.readouterr().err == "Waiting in the Kueue queue default for a pod that reads the storage\n"


def test_an_upload_to_a_volume_that_root_owns_names_fs_group(tmp_path):
    (tmp_path / "code").write_text("a")
    with StorageClient(Cluster(READY), via_head=False) as storage, pytest.raises(KubectlError) as refusal:
        storage.upload(RUN, tmp_path / "code", "digest", "/workspace/code/a")
    assert str(refusal.value).endswith(f"Permission denied: '/workspace/code'; {UNWRITABLE_VOLUME_HINT}")


def test_a_log_is_followed_after_a_program_has_written_to_its_file(tmp_path, monkeypatch):
    cluster = StandIn(tmp_path, monkeypatch)
    path = cluster.run().log(1)
    AppendableFile(path).append(b"one\n")
    with path.open("ab") as file:
        file.write(b"the program's\n")
    AppendableFile(path).append(b"two\n")
    with StorageClient(Kubectl()) as storage:
        text = storage.read(cluster["rlrun"][0], str(path), 0)
    assert text == AppendableFile(path).read(0, 100)
    assert text.endswith(b"two\n")
