"""What a program finds in its pod, under the real kubelet and KubeRay."""

import json

import pytest

from tests.support.common import AS_PROGRAM

pytestmark = pytest.mark.slow
WRITTEN = "cost $(PLAIN) and $$5 and $$(PLAIN) $HOME"
PROGRAM = """
import json, os, socket
client_port_is_open = socket.socket().connect_ex(("127.0.0.1", 10001)) == 0
print("found", json.dumps([os.environ["TEXT"], os.environ["NVIDIA_VISIBLE_DEVICES"], client_port_is_open]))
"""


def test_values_arrive_as_written_and_the_head_has_no_gpu_and_no_client_server(new_run):
    env = [{"name": "PLAIN", "value": "plain"}, {"name": "TEXT", "value": WRITTEN}]
    run = new_run("environment", env=env, **AS_PROGRAM | {"entrypoint": ["python", "-c", PROGRAM]}).apply()
    run.wait_for_phase("Succeeded")
    assert f"found {json.dumps([WRITTEN, 'void', False])}\n" in run.nrl("logs", run.name)
