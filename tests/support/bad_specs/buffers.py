"""Bad specs that concern the buffer."""

URL = "postgresql://nrl@127.0.0.1/runs"
PASSWORD = "hunter2"
WITH_PASSWORD = f"postgresql://nrl:{PASSWORD}@127.0.0.1/runs"


def _sql(**fields):
    return {"buffer": {"kind": "sql", **fields}}


BAD_SPECS = [
    ({"buffer": {"path": "/workspace/a"}}, "spec.buffer.path", "needs kind: files or sql"),
    ({"buffer": {"kind": "files", "url": URL}}, "spec.buffer.url", "needs kind: sql"),
    ({"buffer": {"kind": "files", "name": "a"}}, "spec.buffer.name", "needs kind: sql"),
    ({"buffer": {"urlVariable": "URL"}}, "spec.buffer.urlVariable", "needs kind: sql"),
    (_sql(path="/workspace/a", url=URL), "spec.buffer.path", "give one of"),
    (_sql(path="/workspace/a", urlVariable="URL"), "spec.buffer.path", "give one of"),
    (_sql(url=URL, urlVariable="URL"), "spec.buffer.url", "give one of"),
    (_sql(path="s3://bucket/a.sqlite"), "spec.buffer.path", "SQLite needs a file system"),
    (_sql(url="sqlite:///a.sqlite"), "spec.buffer.url", "give its file as path"),
    (_sql(url="127.0.0.1/runs"), "spec.buffer.url", "must be a database's URL"),
    (_sql(url=WITH_PASSWORD), "spec.buffer.url", "may hold no password"),
    (_sql(url=f"{URL}?Password={PASSWORD}"), "spec.buffer.url", "may hold no password"),
    (_sql(urlVariable=WITH_PASSWORD), "spec.buffer.urlVariable", "must be the name of a variable"),
    (_sql() | {"mode": "learn", "data": None, "rewards": None}, "spec.buffer", "needs path, url or urlVariable"),
    (_sql() | {"storage": {"claimName": None, "uri": "s3://bucket"}}, "spec.buffer.path", "SQLite cannot be"),
    (_sql(url=URL) | {"env": [{"name": "PGPASSWORD", "value": PASSWORD}]}, "spec.env", "use valueFrom"),
    (_sql(urlVariable="URL") | {"env": [{"name": "URL", "value": WITH_PASSWORD}]}, "spec.env", "use valueFrom"),
]
