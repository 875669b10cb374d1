"""The API server, in plain JSON. The official client supplies the credentials."""

import json
import ssl
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp
from kubernetes import client, config

from nrl_api import names
from nrl_api.schema.base import Json

_TIMEOUT = aiohttp.ClientTimeout(total=30)
PAGE_SIZE = 100


class ApiError(Exception):
    """An error response of the API server, with its HTTP status code."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


def is_outage(error: Exception) -> bool:
    """Whether the API server is down or overloaded, which is no fault of ours."""
    overloaded = isinstance(error, ApiError) and (error.code == 429 or error.code >= 500)
    return overloaded or isinstance(error, TimeoutError | aiohttp.ClientError)


@dataclass(frozen=True)
class ApiResource:
    """A kind of object, as the API server's URLs name it."""

    api: str
    plural: str

    def path(self, namespace: str, name: str = "") -> str:
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{self.api}{scope}/{self.plural}/{name}".rstrip("/")


RUNS = ApiResource(f"/apis/{names.API_VERSION}", names.PLURAL)
CLUSTERS = ApiResource("/apis/ray.io/v1", "rayclusters")
PODS = ApiResource("/api/v1", "pods")
NAMESPACES = ApiResource("/api/v1", "namespaces")
SECRETS = ApiResource("/api/v1", "secrets")
EVENTS = ApiResource("/api/v1", "events")
PROFILES = ApiResource(f"/apis/{names.API_VERSION}", names.PROFILE_PLURAL)
LEASES = ApiResource("/apis/coordination.k8s.io/v1", "leases")
WORKLOADS = [ApiResource(f"/apis/kueue.x-k8s.io/{version}", "workloads") for version in ("v1beta2", "v1beta1")]
BY_KIND = {
    "Secret": SECRETS,
    "Pod": PODS,
    "Service": ApiResource("/api/v1", "services"),
    "NetworkPolicy": ApiResource("/apis/networking.k8s.io/v1", "networkpolicies"),
    "ComputeDomain": ApiResource("/apis/resource.nvidia.com/v1beta1", "computedomains"),
}


class KubeClient:
    """The few requests that the operator makes. An empty namespace means a cluster-scoped object."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._config = client.Configuration()
        try:
            config.load_incluster_config(self._config)
        except config.ConfigException:
            config.load_kube_config(client_configuration=self._config)
        self._tls = ssl.create_default_context(cafile=self._config.ssl_ca_cert)
        if self._config.cert_file:
            self._tls.load_cert_chain(self._config.cert_file, self._config.key_file)

    async def get(self, resource: ApiResource, namespace: str, name: str) -> Json | None:
        """Returns None if the object does not exist."""
        try:
            return await self._request("GET", resource.path(namespace, name))
        except ApiError as error:
            if error.code == 404:
                return None
            raise

    async def version(self) -> str:
        return str((await self._request("GET", "/version"))["gitVersion"])

    async def serves_ray_clusters(self) -> bool:
        return any(group["name"] == "ray.io" for group in (await self._request("GET", "/apis"))["groups"])

    async def items(self, resource: ApiResource, namespace: str, **selectors: str) -> AsyncIterator[Json]:
        """Lists the objects, a page at a time, so that a caller which keeps little of each needs little memory."""
        query = selectors | {"limit": str(PAGE_SIZE)}
        while True:
            page = await self._request("GET", resource.path(namespace), query=query)
            for item in page["items"]:
                yield item
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    async def cached_items(
        self, resource: ApiResource, namespace: str, not_older_than: int, **selectors: str
    ) -> list[Json]:
        """Returns a short list from the API server's own cache. Older servers read every paged list from etcd."""
        query = selectors | {"resourceVersion": str(not_older_than), "resourceVersionMatch": "NotOlderThan"}
        return list((await self._request("GET", resource.path(namespace), query=query))["items"])

    async def create(self, resource: ApiResource, body: Json) -> bool:
        """Returns False if the name is taken. A field that the server does not know is an error, and not dropped."""
        path = resource.path(body["metadata"]["namespace"])
        try:
            await self._request("POST", path, body, {"fieldValidation": "Strict"})
        except ApiError as error:
            if error.code == 409 and "already exists" in str(error):
                return False
            raise
        return True

    async def delete(self, resource: ApiResource, namespace: str, name: str, uid: str, *, force: bool = False) -> None:
        """Deletes that one object, and never a successor of the same name."""
        options: Json = {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
        if force:
            options["gracePeriodSeconds"] = 0
        try:
            await self._request("DELETE", resource.path(namespace, name), options)
        except ApiError as error:
            if error.code not in (404, 409):
                raise

    async def patch(self, resource: ApiResource, namespace: str, name: str, operations: list[Json]) -> None:
        await self._request("PATCH", resource.path(namespace, name), operations)

    async def replace(self, resource: ApiResource, body: Json) -> None:
        """Writes the whole object. It fails with 409 if the object has changed since it was read."""
        await self._request("PUT", resource.path(body["metadata"]["namespace"], body["metadata"]["name"]), body)

    async def replace_status(self, run: Json, status: Json) -> Json:
        """Writes a run's status. It fails with 409 if the run has changed since it was read."""
        path = RUNS.path(run["metadata"]["namespace"], run["metadata"]["name"])
        # The API server keeps the stored spec anyway, but would first decode this one and fill in its defaults.
        body = {key: value for key, value in run.items() if key != "spec"} | {"status": status}
        return await self._request("PUT", f"{path}/status", body)

    async def _request(self, method: str, path: str, body: object = None, query: Json | None = None) -> Json:
        # Asked for each time, since this is where the client picks up a rotated token.
        headers = {auth["key"]: auth["value"] for auth in self._config.auth_settings().values() if auth["value"]}
        if method == "PATCH":
            headers["Content-Type"] = "application/json-patch+json"
        async with self._session.request(
            method, self._config.host + path, json=body, params=query, headers=headers, ssl=self._tls, timeout=_TIMEOUT
        ) as response:
            text = await response.text()
        is_json = response.content_type == "application/json"
        if not response.ok:
            raise ApiError(response.status, json.loads(text).get("message", text) if is_json else text)
        return dict(json.loads(text))
