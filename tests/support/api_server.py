"""A real kube-apiserver with etcd, on loopback, of the oldest version that nrl supports. It has no nodes."""

import json
import os
import secrets
import socket
import ssl
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import yaml

from e2e.cluster.shell import TOOLS, background, run, until
from e2e.cluster.tools import from_conda
from tests.support.common import CHECKOUT, manifest

VERSION = "1.30.3"
_PREFIX = f"oldest-server-{VERSION}"
_PROGRAMS = TOOLS / _PREFIX / "bin"
_PLURALS = {
    "CustomResourceDefinition": "customresourcedefinitions",
    "ValidatingAdmissionPolicy": "validatingadmissionpolicies",
    "ValidatingAdmissionPolicyBinding": "validatingadmissionpolicybindings",
}


class Refused(Exception):
    pass


class ApiServer:
    def __init__(self, port, certificate, token):
        self._port = port
        self._certificate = certificate
        self._token = token

    def request(self, path, document=None):
        """Posts the document, if there is one."""
        request = urllib.request.Request(
            f"https://127.0.0.1:{self._port}{path}",
            data=json.dumps(document).encode() if document else None,
            headers={"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"},
        )
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self._certificate))
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({}), tls).open(
                request, timeout=60
            ) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            raise Refused(error.read().decode()) from None

    def refusal(self, path, document):
        """Returns why the server would not create the document, or an empty string."""
        try:
            self.request(f"{path}?dryRun=All&fieldValidation=Strict", document)
        except Refused as error:
            return str(error)
        return ""

    def install_crds(self):
        """Creates all that is in crds/, and waits until it has taken effect."""
        for file in CHECKOUT.glob("crds/*.yaml"):
            for document in yaml.load_all(file.read_text(), yaml.CSafeLoader):
                self.request(f"/apis/{document['apiVersion']}/{_PLURALS[document['kind']]}", document)
        until("the profiles to be served", lambda: self.serves("/apis/nrl.dev/v1alpha1/rlprofiles"))
        runs = "/apis/nrl.dev/v1alpha1/namespaces/default/rlruns"
        until("the admission policy", lambda: "required without entrypoint" in self.refusal(runs, manifest(model=None)))

    def kubeconfig(self):
        cluster = {"server": f"https://127.0.0.1:{self._port}", "certificate-authority": str(self._certificate)}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }

    def serves(self, path):
        with suppress(OSError, Refused):
            return bool(self.request(path))
        return False


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


@contextmanager
def oldest_api_server(home):
    with mock.patch.dict(os.environ):  # Other tests must not find these old programs on PATH.
        from_conda(_PREFIX, [f"kubernetes-server={VERSION}", "etcd", "openssl"])
    port, client_port, peer_port = _free_ports(3)
    token = secrets.token_hex(16)
    (home / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    run(_PROGRAMS / "openssl", "genrsa", "-out", home / "accounts.key", "2048")
    clients = f"http://127.0.0.1:{client_port}"
    etcd = [
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
        "--data-dir=etcd",
        "--unsafe-no-fsync",
    ]
    apiserver = [
        f"--etcd-servers={clients}",
        "--bind-address=127.0.0.1",
        f"--secure-port={port}",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--cert-dir=.",
        "--token-auth-file=tokens.csv",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        "--disable-admission-plugins=ServiceAccount",  # No controller creates any here.
    ]
    with background(home, _PROGRAMS / "etcd", *etcd), background(home, _PROGRAMS / "kube-apiserver", *apiserver):
        server = ApiServer(port, home / "apiserver.crt", token)
        until(f"the API server; its log is in {home}", lambda: server.serves("/readyz"))
        yield server
