"""The sidecar of the head pod. It needs no Kubernetes credentials, and works beside any trainer image.

    job ── events, in its channel folder ──> attempts.py ──> server.py ── summary, long poll ──> operator
    job <── stop and save requests ───────── attempts.py <── server.py <────────────────────────  operator
    job ── output, in Ray's log file ──────> log_copy.py ──> the run directory, and this container's output

For a user's own program, `programs/` makes the summary from what the program reports.
"""
