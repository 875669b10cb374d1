"""Where the curves go besides the run directory."""

from nrl_api.base import Strict


class Monitors(Strict):
    pass
