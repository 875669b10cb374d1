"""Runs beside a Ray head, in its network namespace. Does what the kubelet, the operator and a program would."""

import json
import os
import socket
import sys
import time
import urllib.request

from ray.job_submission import JobSubmissionClient

pod_ip = os.environ["NRL_POD_IP"]
host = f"[{pod_ip}]" if ":" in pod_ip else pod_ip
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(port, path):
    deadline = time.monotonic() + 200
    while True:
        try:
            return opener.open(f"http://{host}:{port}{path}", timeout=10).status
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


def listens(port):
    with socket.socket(socket.AF_INET6 if ":" in pod_ip else socket.AF_INET) as connection:
        return connection.connect_ex((pod_ip, port)) == 0


probes = [wait_for(8265, "/api/gcs_healthz"), wait_for(52365, "/api/local_raylet_healthz")]
program = "import ray; ray.init(); print('at', ray.get(ray.remote(num_cpus=0)(ray.util.get_node_ip_address).remote()))"
del os.environ["RAY_ADDRESS"]  # The client would prefer it to the address that it is given.
jobs = JobSubmissionClient(f"http://{host}:8265")
job = jobs.submit_job(entrypoint=f'python -c "{program}"')
while not jobs.get_job_status(job).is_terminal():
    time.sleep(0.5)
facts = {"probes": probes, "job": jobs.get_job_status(job), "log": jobs.get_job_logs(job), "client": listens(10001)}
json.dump(facts, sys.stdout)
