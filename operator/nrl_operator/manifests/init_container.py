"""Shortens the init container that KubeRay gives each worker, which no field of a RayCluster can change.

In a Bash loop it runs `ray health-check`, which needs 3 CPU-seconds to start and gets a fifth of a core, and sleeps 5 s
between tries. It inherits the Ray container's variables, and Bash takes a function from those. So there `ray` only
waits for the head's port. Any other call is Ray's own, and so is that one once the head is two minutes late.
"""

from nrl_api.schema.base import Json
from nrl_api.schema.versions import major_minor

# Only the Ray container has RAY_PORT. To connect to a dead node takes minutes, so `read` limits it.
_RAY_FUNCTION = """() {
  if [[ -z $RAY_PORT && $# == 3 && $1 == health-check && $2 == --address ]]; then
    while (( SECONDS < 120 )); do
      read -rt 2 < <(: >"/dev/tcp/${3%:*}/${3##*:}" && echo) && return
      sleep 0.3
    done
  fi
  command ray "$@"
}"""
VARIABLE: Json = {"name": "BASH_FUNC_ray%%", "value": _RAY_FUNCTION}


def works_on(kubernetes: str) -> bool:
    """Whether that version of Kubernetes takes the variable. Before 1.32, a variable's name may not have a % in it."""
    version = major_minor(kubernetes)
    return version is not None and version >= (1, 32)
