"""Runs `spec.entrypoint`: brings its code to every pod, passes a stop on to it, and says how it ended.

    wait for the config ─▶ install packages ─▶ start the program ─▶ join Ray, send the code ─▶ supervise ─▶ report

The program starts before its code is on the workers, and `nrl_gate` holds its `ray.init` until then. Events are plain
dictionaries here, since the models of `nrl_api.protocol.events` need pydantic.
"""

import json
import os
import re
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from nrl_api.errors import UserError
from nrl_api.protocol.prestop import PreStopLock
from nrl_api.storage.code_folder import CodeFolder, search_path
from nrl_pod import nrl_gate, packages, processes
from nrl_pod.entrypoint.config import INTERIM_CONFIG, MISSING_CHECKPOINTS, UNSAVED_STEPS, RunnerConfig
from nrl_pod.entrypoint.missing_checkpoints import missing_checkpoints
from nrl_pod.entrypoint.reaper import ReapedProgram
from nrl_pod.launcher import exit_with_the_launcher
from nrl_pod.node_agent import code_archive

if TYPE_CHECKING:
    from nrl_pod.node_agent.agent_group import NodeAgentGroup

Event = dict[str, object]
_POLL_SECONDS = 0.1
_STALL_GRACE_SECONDS = 10
_EXIT_SECONDS = 5  # The part of the grace period that a framework has left to exit, at least.


class Runner:
    """Runs one attempt of a user's program, and holds the head pod's preStop lock meanwhile."""

    def __init__(self, config: RunnerConfig) -> None:
        self._config = config
        self._prestop_lock = PreStopLock(Path(config.pod_folder))
        self._code = CodeFolder.in_pod_folder(config.pod_folder)
        self._mark = processes.mark_of(config.pod_folder, config.events)
        self._environment = dict(os.environ) | config.environment | {processes.MARK: self._mark}
        self._channel = Path(config.events).parent
        self._gate = self._channel / "gate"
        self._prestop_lock.hold()

    def wait_for(self, config_file: Path) -> Event | None:
        """Waits for the config's file. Returns None once it is there, and otherwise the attempt's result."""
        deadline = time.monotonic() + self._config.start_seconds
        while not config_file.exists():
            if self._must_stop(None):
                return _stopped_early()
            if time.monotonic() > deadline:
                message = f"The program's code and run directory were not ready in {self._config.start_seconds} s"
                return _ended("Failed", f"{message}; look at the log of the head pod's reporter", "Stalled")
            time.sleep(_POLL_SECONDS / 5)
        return None

    def run(self) -> Event:
        """Runs the program to its end, and returns the attempt's result."""
        config = self._config
        processes.end_leftovers(config.pod_folder, self._mark)
        project = self._code.project(config.project)
        needs_packages = config.packages and not self._code.packages.is_dir()
        if needs_packages and not self._install_packages():
            return _stopped_early()
        has_code_to_send = not config.local and any(entry.is_dir() for entry in self._code.path.iterdir())
        self._set_import_paths(project, has_code_to_send)
        self._choose_checkpoint(project)
        packed_code = code_archive.pack(
            [entry for entry in self._code.path.iterdir() if entry.is_dir() and has_code_to_send]
        )
        agents = self._start_ray() if config.local else None
        if self._must_stop(agents):
            return _stopped_early()
        try:
            program = ReapedProgram(config.command, project, self._environment)
        except OSError as error:
            raise UserError(f"spec.entrypoint: cannot run {config.command[0]}: {error.strerror}") from None
        self.send({"kind": "doing", "message": "The program is running", "running": True})
        try:
            agents = agents or self._join_ray(packed_code)
            return self._supervise(program, agents)
        finally:
            program.kill()
            _clear_ray()
            if agents:
                agents.end_processes()

    def send(self, event: Event) -> None:
        """Appends an event to the channel.

        On a full disk it is lost. The first line feed parts it from an event that such a disk has cut short.
        """
        with suppress(OSError), Path(self._config.events).open("a", encoding="utf-8") as file:
            file.write(f"\n{json.dumps(event)}\n")

    def _report(self, message: str) -> None:
        _print(message)
        self.send({"kind": "doing", "message": message})

    def _install_packages(self) -> bool:
        """Installs `code.packages`. Returns False if the run is stopped meanwhile."""
        self._report(f"Installing {', '.join(self._config.packages)}")
        with ThreadPoolExecutor(1) as thread:
            installation = thread.submit(packages.install, self._config.packages, self._code)
            is_stopped = False
            while not wait([installation], _POLL_SECONDS).done:
                is_stopped = is_stopped or self._must_stop(None)
                if is_stopped:
                    processes.end_descendants()
        if not is_stopped:
            installation.result()
        return not is_stopped

    def _choose_checkpoint(self, project: Path | None) -> None:
        """Sets NRL_CHECKPOINT to the newest checkpoint that is still there.

        Only this container sees the volumes and the working folder that the program will see.
        """
        missing = missing_checkpoints(self._config, project)
        self._environment["NRL_CHECKPOINT"] = next(
            (path for path in self._config.checkpoints if path not in missing), ""
        )
        for path in missing:
            _print(f"The checkpoint {path} is no longer there")
        with suppress(OSError):  # The status then lists them for longer.
            (self._channel / MISSING_CHECKPOINTS).write_text(json.dumps(missing), encoding="utf-8")

    def _set_import_paths(self, project: Path | None, has_code_to_send: bool) -> None:
        """Puts the run's code before the image's, for the program and for its Ray workers."""
        paths = self._code.import_paths(self._config.libraries)
        if project:
            paths.append(str(project))
        if not paths:
            self._pass_to_ray_workers([processes.MARK])
            return
        if has_code_to_send:
            paths.append(self._close_gate())
        environment = self._environment
        environment["PYTHONPATH"] = search_path(paths, environment.get("PYTHONPATH"))
        scripts = self._code.packages / "bin"
        if scripts.is_dir():
            environment["PATH"] = search_path([str(scripts)], environment.get("PATH"))
        self._pass_to_ray_workers([processes.MARK, "PYTHONPATH", "PATH"])

    def _pass_to_ray_workers(self, names: list[str]) -> None:
        """Gives those variables to the program's tasks and actors. Its own `runtime_env` is merged on top."""
        environment = self._environment
        job = json.loads(environment.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
        variables = {name: environment[name] for name in names if name in environment}
        environment["RAY_JOB_CONFIG_JSON_ENV_VAR"] = json.dumps(job | {"runtime_env": {"env_vars": variables}})
        environment["RAY_OVERRIDE_JOB_RUNTIME_ENV"] = "1"

    def _close_gate(self) -> str:
        """Makes the program's `ray.init` wait for the code's delivery. Returns the folder to import the hook from."""
        folder = self._code.path / "gate"
        folder.mkdir()
        shutil.copy(nrl_gate.__file__, folder)
        self._gate.touch()
        self._environment |= {
            nrl_gate.NEXT_HOOK: self._environment.get(nrl_gate.HOOK, ""),
            nrl_gate.HOOK: "nrl_gate.wait",
            nrl_gate.CLOSED: str(self._gate),
        }
        return str(folder)

    def _start_ray(self) -> "NodeAgentGroup":
        """Starts the private Ray of a local run, which has no worker pods."""
        import ray

        from nrl_pod.node_agent.agent_group import NodeAgentGroup

        roles = self._config.roles
        started = ray.init(
            "local",
            num_gpus=sum(role.replicas * role.gpus for role in roles),
            resources={role.resource: role.replicas * (role.gpus or 1) for role in roles},
            include_dashboard=False,
            logging_level="WARNING",
            _temp_dir=f"{self._config.pod_folder}/ray",
        )
        self._environment["RAY_ADDRESS"] = started["gcs_address"]
        return NodeAgentGroup(self._prestop_lock.folder, [])

    def _join_ray(self, packed_code: IO[bytes] | None) -> "NodeAgentGroup":
        """Connects to the cluster's Ray. That takes seconds, which the program need not wait for."""
        import ray

        from nrl_pod.node_agent.agent_group import NodeAgentGroup

        ray.init("auto", log_to_driver=False, logging_level="WARNING")
        for package in ("nrl_api", "nrl_pod"):  # The workers' image need not have them.
            ray.cloudpickle.register_pickle_by_value(sys.modules[package])
        return NodeAgentGroup(self._prestop_lock.folder, self._config.roles, packed_code, self._mark)

    def _must_stop(self, agents: "NodeAgentGroup | None") -> bool:
        """Whether a stop was requested, or a needed pod is terminating. It also lets terminating rollout pods go."""
        self._heartbeat()
        if agents:
            for node in agents.nodes("rollout").intersection(agents.leaving_nodes()):
                agents.release(node)
        if self._prestop_lock.termination_requested or Path(self._config.stop).exists():
            return True
        return bool(agents and agents.poll_termination())

    def _supervise(self, program: ReapedProgram, agents: "NodeAgentGroup") -> Event:
        """Waits until the program ends, stalls or must stop, and returns the attempt's result."""
        config = self._config
        progress = Path(self._config.progress)
        while (code := program.poll()) is None:
            if agents.has_code():
                self._gate.unlink(missing_ok=True)
            if self._must_stop(agents):
                seconds_left = config.grace_seconds - self._wait_for_checkpoint(program)
                code = self._terminate(program, seconds_left)
                return _ended("Stopped", f"Stopped; the program {_describe_exit(code)}")
            # A program that reports nothing may be quiet for as long as it likes.
            if progress.exists() and time.time() - progress.stat().st_mtime > config.stall_seconds:
                self._terminate(program, _STALL_GRACE_SECONDS)
                return _ended("Failed", f"The program reported no progress for {config.stall_seconds} s", "Stalled")
            time.sleep(_POLL_SECONDS)
        return _failure(code, agents) if code else _ended("Succeeded", "The program finished")

    def _wait_for_checkpoint(self, program: ReapedProgram) -> int:
        """Waits for the next checkpoint of a framework that does not save on SIGTERM. Returns the seconds taken."""
        if not self._config.checkpoint_folder:
            return 0
        folder = Path(self._config.checkpoint_folder)
        unsaved = self._channel / UNSAVED_STEPS
        newest = _newest_step_in(folder)
        began = time.monotonic()
        limit = self._config.grace_seconds - max(_EXIT_SECONDS, self._config.grace_seconds // 20)
        if unsaved.exists():
            _print(f"Waiting up to {limit} s for the program's next checkpoint")
        while unsaved.exists() and program.poll() is None and time.monotonic() - began < limit:
            if _newest_step_in(folder) > newest:
                break
            self._heartbeat()
            time.sleep(_POLL_SECONDS)
        return round(time.monotonic() - began)

    def _terminate(self, program: ReapedProgram, seconds: float) -> int:
        """Sends SIGTERM, kills the program if it takes longer than `seconds`, and returns its exit code."""
        _print(f"Sending SIGTERM to the program, which has {seconds} s to end")
        program.terminate()
        deadline = time.monotonic() + seconds
        while program.poll() is None and time.monotonic() < deadline:
            self._heartbeat()
            time.sleep(_POLL_SECONDS)
        return program.kill()

    def _heartbeat(self) -> None:
        with suppress(OSError):
            Path(self._config.pulse).touch()


def _print(message: str) -> None:
    with suppress(OSError):  # A full disk must not keep the program from being stopped.
        print(message, flush=True)


def _newest_step_in(folder: Path) -> int:
    names = (re.fullmatch(r"step_(\d+)", path.name) for path in folder.glob("step_*"))
    return max((int(name[1]) for name in names if name), default=0)


def _clear_ray() -> None:
    """Removes the program's detached actors and placement groups, which would keep GPUs from what runs next."""
    import ray
    from ray.util.placement_group import PlacementGroup

    if not ray.is_initialized():
        return
    for actor in ray.util.list_named_actors(all_namespaces=True):
        if not actor["name"].startswith("_ray_internal"):  # Such as the one that runs us.
            with suppress(ValueError):
                ray.kill(ray.get_actor(actor["name"], actor["namespace"]))
    for group_id, group in ray.util.placement_group_table().items():
        if group["state"] != "REMOVED":
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group_id)))


def _failure(code: int, agents: "NodeAgentGroup") -> Event:
    """Returns the result of a failed program.

    Its own error may be secondary, so the pods are checked for a root cause.
    """
    message = f"The program {_describe_exit(code)}"
    for pod, health in agents.health(agents.nodes("trainer")):
        if not health:
            return _ended("Failed", f"The trainer pod at {pod.address} no longer answers", "PodLost", pod.address)
        if health.xids:
            return _ended("Failed", f"A GPU reported Xid {health.xids[0]}. {message}", "GpuFault", pod.address)
        if health.oom_kills:
            advice = f"A {pod.role} pod ran out of memory; raise spec.cluster.{pod.role}.memory"
            return _ended("Failed", advice, "OutOfHostMemory", pod.address)
    return _ended("Failed", message, "Crashed" if code < 0 else "Exception")


def _describe_exit(code: int) -> str:
    return f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"


def _ended(outcome: str, message: str, cause: str | None = None, address: str | None = None) -> Event:
    return {"kind": "ended", "outcome": outcome, "message": message, "cause": cause, "address": address}


def _stopped_early() -> Event:
    return _ended("Stopped", "Stopped before the program began")


def main() -> int:
    """Runs the attempt. The one argument is the config's file, which appears once the code is unpacked."""
    config_file = Path(sys.argv[1])
    config = RunnerConfig.load(config_file.with_name(INTERIM_CONFIG))
    if config.local:
        exit_with_the_launcher(config.pod_folder)
    else:
        os.umask(0o002)  # The reporter may be another user of our group.
    runner = Runner(config)
    result = runner.wait_for(config_file)
    if not result:
        config = RunnerConfig.load(config_file)
        runner = Runner(config)
        try:
            result = json.loads(config.refusal) if config.refusal else runner.run()
        except UserError as error:
            result = _ended("Failed", str(error), "BadInput")
    _print(str(result["message"]))
    runner.send(result)
    code = int(result["outcome"] == "Failed")
    if not config.local:
        os._exit(code)  # Leaving Ray in order would only hold up the next job.
    return code


if __name__ == "__main__":
    sys.exit(main())
