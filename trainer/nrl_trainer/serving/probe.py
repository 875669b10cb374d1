"""`python -m nrl_trainer.serving.probe` prints the server's key if the server in this pod answers, and else nothing."""

import hmac
import os
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException

from nrl_api.protocol.serving import SERVER_PORT


def api_key() -> str:
    """Derives the key from the run's token. So it needs no Secret of its own, and gives no access to Ray."""
    return hmac.new(os.environ["RAY_AUTH_TOKEN"].encode(), b"serve", "sha256").hexdigest()


def is_serving(port: int = SERVER_PORT) -> bool:
    with suppress(OSError, HTTPException), closing(HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == HTTPStatus.OK
    return False


if __name__ == "__main__":
    print(api_key() if is_serving() else "")
