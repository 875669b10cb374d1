"""A proxy on loopback in front of the tests' S3 server. It stands in for the rules of other stores, and counts."""

import threading
from collections import Counter, defaultdict
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from nrl_api.storage import fs

_DENIED = (403, b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>")
_DENIED_IN_BULK = (200, b"<DeleteResult><Error><Key>any</Key><Code>AccessDenied</Code></Error></DeleteResult>")
_UNEVEN = (400, b"<Error><Code>InvalidPart</Code><Message>Non-trailing parts must have one length</Message></Error>")
_CHECKSUM = (400, b"<Error><Code>InvalidArgument</Code><Message>Unknown checksum header</Message></Error>")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def refusal(self, query, body):
        rules = self.server.rules
        part_sizes = self.server.part_sizes[query.get("uploadId", [""])[0]]
        if "partNumber" in query:
            part_sizes[int(query["partNumber"][0])] = len(body)
        leading_sizes = {part_sizes[number] for number in sorted(part_sizes)[:-1]}
        has_checksum = any(name.lower().startswith("x-amz-checksum") for name in self.headers)
        refusals = {
            "even parts": _UNEVEN if self.command == "POST" and len(leading_sizes) > 1 else None,
            "no checksum headers": _CHECKSUM if has_checksum else None,
            "no multipart": _DENIED if "uploads" in query else None,
            "no deletes": _DENIED if self.command == "DELETE" else _DENIED_IN_BULK if "delete" in query else None,
            "deletes do nothing": (204, b"") if self.command == "DELETE" else None,
            "no listing": _DENIED if "list-type" in query else None,
        }
        return next(filter(None, map(refusals.__getitem__, rules)), None)

    def relay(self):
        address = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if refusal := self.refusal(parse_qs(address.query, keep_blank_values=True), body):
            status, answer = refusal
            headers = [("Content-Length", str(len(answer)))]
        else:
            with closing(HTTPConnection(self.server.upstream, timeout=60)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                status = response.status
                answer = response.read()
            headers = [header for header in response.getheaders() if header[0].lower() != "transfer-encoding"]
            if "Content-Length" not in dict(headers):
                headers.append(("Content-Length", str(len(answer))))
            if self.command == "GET":
                self.server.bytes_read[unquote(address.path)] += len(answer)
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(answer)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay


@contextmanager
def picky_s3(s3, *rules):
    """This process and its children then reach S3 through it. Its `rules` may be changed meanwhile."""
    forget_clients = type(fs.to_path(s3.uri).fs).clear_instance_cache
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as proxy, pytest.MonkeyPatch.context() as patch:
        proxy.upstream = urlsplit(s3.environment["AWS_ENDPOINT_URL"]).netloc
        proxy.rules = set(rules)
        proxy.part_sizes = defaultdict(dict)
        proxy.bytes_read = Counter()
        threading.Thread(target=proxy.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
        forget_clients()
        try:
            yield proxy
        finally:
            proxy.shutdown()
            forget_clients()
