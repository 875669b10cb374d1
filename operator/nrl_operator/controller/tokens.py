"""Each run's Ray token is derived from one key, so the operator needs no right to read Secrets in users' namespaces."""

import base64
import hmac
import secrets

from nrl_operator.kube.client import SECRETS, KubeClient
from nrl_operator.manifests.inputs import Owner
from nrl_operator.manifests.objects import token_secret_name


class Tokens:
    """Derives each run's token from the operator's key."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    @classmethod
    async def load(cls, kube: KubeClient, namespace: str, name: str) -> "Tokens":
        """Reads the key from its Secret, which it creates on first use.

        Helm does not own it, so that runs outlive a reinstall.
        """
        while not (secret := await kube.get(SECRETS, namespace, name)):
            metadata = {"namespace": namespace, "name": name}
            body = {"metadata": metadata, "immutable": True, "stringData": {"key": secrets.token_hex(32)}}
            await kube.create(SECRETS, body)
        return cls(base64.b64decode(secret["data"]["key"]))

    def of(self, owner: Owner) -> str:
        """Returns the run's token."""
        # `pod_uid` can come from a label, so the namespace is needed to keep other tenants' tokens out of reach.
        return hmac.new(self._key, f"{owner.namespace}/{owner.name}/{owner.pod_uid}".encode(), "sha256").hexdigest()

    def secret_name(self, owner: Owner) -> str:
        """Returns the name of the run's Secret, which changes with the operator's key."""
        return token_secret_name(owner, self.of(owner))
