"""nrl's Python client.

    import nrl

    run = nrl.Client(namespace="research").launch("run.yaml", {"training.steps": 20})
    run.wait()
    print(run.metrics()["reward"])

These names are the public ones, and the only ones that the project re-exports. Their code is the plugin's.
"""

from kubectl_nrl.client.client import Client
from kubectl_nrl.client.run import Run
from kubectl_nrl.client.table import Table
from kubectl_nrl.launch.follow import RunEndedError
from kubectl_nrl.launch.serving import Server
from nrl_api import __version__
from nrl_api.errors import UserError
from nrl_api.status import Phase, Status

__all__ = ["Client", "Phase", "Run", "RunEndedError", "Server", "Status", "Table", "UserError", "__version__"]
