"""The clients of `spec.environment`. Each plays an episode against a library that runs in a pod of its own.

registry.py is the way in. In the driver, venvs.py and archives.py prepare what a server needs, and local_server.py
starts it for `--local`. In an episode worker, connection.py reaches the server for the workflow of its kind.
"""
