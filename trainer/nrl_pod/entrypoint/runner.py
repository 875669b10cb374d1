"""Runs `spec.entrypoint`: brings its code to every pod, passes a stop on to it, and says how it ended."""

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
_LOOK_SECONDS = 0.1
_STALL_GRACE_SECONDS = 10
_LEAVING_SECONDS = 5  # The part of the grace period that a framework has left to exit, at least.


class Runner:
    def __init__(self, plan: RunnerConfig) -> None:
        self._plan = plan
        self._door = PreStopLock(Path(plan.door))
        self._code = CodeFolder.in_pod_folder(plan.door)
        self._mark = processes.mark_of(plan.door, plan.events)
        self._environment = dict(os.environ) | plan.environment | {processes.MARK: self._mark}
        self._channel = Path(plan.events).parent
        self._gate = self._channel / "gate"
        self._door.hold()

    def wait_for(self, plan_file: Path) -> Event | None:
        """Returns None once the plan is there, and otherwise the attempt's ending."""
        deadline = time.monotonic() + self._plan.start_seconds
        while not plan_file.exists():
            if self._must_stop(None):
                return _ended("Stopped", "Stopped before the program began")
            if time.monotonic() > deadline:
                message = f"The program's code and run directory were not ready in {self._plan.start_seconds} s"
                return _ended("Failed", f"{message}; look at the log of the head pod's reporter", "Stalled")
            time.sleep(_LOOK_SECONDS / 5)
        return None

    def run(self) -> Event:
        plan = self._plan
        processes.end_leftovers(plan.door, self._mark)
        project = self._code.project(plan.project)
        if plan.packages and not self._code.packages.is_dir() and not self._install_packages():
            return _ended("Stopped", "Stopped before the program began")
        paths = [*self._code.import_paths(plan.libraries), *map(str, filter(None, [project]))]
        has_files = not plan.local and any(map(Path.is_dir, self._code.path.iterdir()))
        if paths:
            self._import_first([*paths, self._close_gate()] if has_files else paths)
        self._pass_to_ray_workers([processes.MARK, *(("PYTHONPATH", "PATH") if paths else ())])
        self._choose_checkpoint(project)
        packed = code_archive.pack([entry for entry in self._code.path.iterdir() if entry.is_dir() and has_files])
        crew = self._start_ray() if plan.local else None
        if self._must_stop(crew):
            return _ended("Stopped", "Stopped before the program began")
        try:
            program = ReapedProgram(plan.command, project, self._environment)
        except OSError as error:
            raise UserError(f"spec.entrypoint: cannot run {plan.command[0]}: {error.strerror}") from None
        self.send({"kind": "doing", "message": "The program is running", "running": True})
        try:
            crew = crew or self._join_ray(packed)
            return self._supervise(program, crew)
        finally:
            program.kill()
            _clear_ray()
            if crew:
                crew.end_processes()

    def send(self, event: Event) -> None:
        """On a full disk the event is lost. The first line feed parts it from one that such a disk has cut short."""
        with suppress(OSError), Path(self._plan.events).open("a", encoding="utf-8") as file:
            file.write(f"\n{json.dumps(event)}\n")

    def _say(self, message: str) -> None:
        _print(message)
        self.send({"kind": "doing", "message": message})

    def _install_packages(self) -> bool:
        """Returns False if the run is stopped meanwhile."""
        self._say(f"Installing {', '.join(self._plan.packages)}")
        with ThreadPoolExecutor(1) as thread:
            installation = thread.submit(packages.install, self._plan.packages, self._code)
            is_stopped = False
            while not wait([installation], _LOOK_SECONDS).done:
                if is_stopped := is_stopped or self._must_stop(None):
                    processes.end_descendants()
        if not is_stopped:
            installation.result()
        return not is_stopped

    def _choose_checkpoint(self, project: Path | None) -> None:
        """Only this container sees the volumes and the working folder that the program will see."""
        missing = missing_checkpoints(self._plan, project)
        self._environment["NRL_CHECKPOINT"] = next((path for path in self._plan.checkpoints if path not in missing), "")
        for path in missing:
            _print(f"The checkpoint {path} is no longer there")
        with suppress(OSError):  # The status then lists them for longer.
            (self._channel / MISSING_CHECKPOINTS).write_text(json.dumps(missing), encoding="utf-8")

    def _import_first(self, paths: list[str]) -> None:
        environment = self._environment
        environment["PYTHONPATH"] = search_path(paths, environment.get("PYTHONPATH"))
        if (scripts := self._code.packages / "bin").is_dir():
            environment["PATH"] = search_path([str(scripts)], environment.get("PATH"))

    def _pass_to_ray_workers(self, names: list[str]) -> None:
        """Gives those variables to the program's tasks and actors. Its own `runtime_env` is merged on top."""
        environment = self._environment
        job = json.loads(environment.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
        variables = {name: environment[name] for name in names if name in environment}
        environment["RAY_JOB_CONFIG_JSON_ENV_VAR"] = json.dumps(job | {"runtime_env": {"env_vars": variables}})
        environment["RAY_OVERRIDE_JOB_RUNTIME_ENV"] = "1"

    def _close_gate(self) -> str:
        """Returns the folder to import it from."""
        (folder := self._code.path / "gate").mkdir()
        shutil.copy(nrl_gate.__file__, folder)
        self._gate.touch()
        self._environment |= {
            nrl_gate.NEXT_HOOK: self._environment.get(nrl_gate.HOOK, ""),
            nrl_gate.HOOK: "nrl_gate.wait",
            nrl_gate.CLOSED: str(self._gate),
        }
        return str(folder)

    def _start_ray(self) -> "NodeAgentGroup":
        import ray

        from nrl_pod.node_agent.agent_group import NodeAgentGroup

        roles = self._plan.roles
        started = ray.init(
            "local",
            num_gpus=sum(role.replicas * role.gpus for role in roles),
            resources={role.resource: role.replicas * (role.gpus or 1) for role in roles},
            include_dashboard=False,
            logging_level="WARNING",
            _temp_dir=f"{self._plan.door}/ray",
        )
        self._environment["RAY_ADDRESS"] = started["gcs_address"]
        return NodeAgentGroup(self._door.folder, [])

    def _join_ray(self, packed: IO[bytes] | None) -> "NodeAgentGroup":
        """It takes seconds, which the program need not wait for."""
        import ray

        from nrl_pod.node_agent.agent_group import NodeAgentGroup

        ray.init("auto", log_to_driver=False, logging_level="WARNING")
        for package in ("nrl_api", "nrl_pod"):  # The workers' image need not have them.
            ray.cloudpickle.register_pickle_by_value(sys.modules[package])
        return NodeAgentGroup(self._door.folder, self._plan.roles, packed, self._mark)

    def _must_stop(self, crew: "NodeAgentGroup | None") -> bool:
        self._pulse()
        if crew:
            for node in crew.nodes("rollout").intersection(crew.leaving_nodes()):
                crew.release(node)
        return (
            self._door.termination_requested or Path(self._plan.stop).exists() or bool(crew and crew.poll_termination())
        )

    def _supervise(self, program: ReapedProgram, crew: "NodeAgentGroup") -> Event:
        plan = self._plan
        progress = Path(self._plan.progress)
        while (code := program.poll()) is None:
            if crew.has_code():
                self._gate.unlink(missing_ok=True)
            if self._must_stop(crew):
                seconds_left = plan.grace_seconds - self._wait_for_checkpoint(program)
                return _ended("Stopped", f"Stopped; the program {_how(self._end(program, seconds_left))}")
            # A program that reports nothing may be quiet for as long as it likes.
            if progress.exists() and time.time() - progress.stat().st_mtime > plan.stall_seconds:
                self._end(program, _STALL_GRACE_SECONDS)
                return _ended("Failed", f"The program reported no progress for {plan.stall_seconds} s", "Stalled")
            time.sleep(_LOOK_SECONDS)
        return _failure(code, crew) if code else _ended("Succeeded", "The program finished")

    def _wait_for_checkpoint(self, program: ReapedProgram) -> int:
        """For a framework that does not save on SIGTERM. Returns the seconds that this took."""
        if not self._plan.checkpoint_folder:
            return 0
        folder = Path(self._plan.checkpoint_folder)
        unsaved = self._channel / UNSAVED_STEPS
        newest = _newest_step_in(folder)
        began = time.monotonic()
        limit = self._plan.grace_seconds - max(_LEAVING_SECONDS, self._plan.grace_seconds // 20)
        if unsaved.exists():
            _print(f"Waiting up to {limit} s for the program's next checkpoint")
        while unsaved.exists() and program.poll() is None and time.monotonic() - began < limit:
            if _newest_step_in(folder) > newest:
                break
            self._pulse()
            time.sleep(_LOOK_SECONDS)
        return round(time.monotonic() - began)

    def _end(self, program: ReapedProgram, seconds: float) -> int:
        """Returns the exit code."""
        _print(f"Sending SIGTERM to the program, which has {seconds} s to end")
        program.terminate()
        deadline = time.monotonic() + seconds
        while program.poll() is None and time.monotonic() < deadline:
            self._pulse()
            time.sleep(_LOOK_SECONDS)
        return program.kill()

    def _pulse(self) -> None:
        with suppress(OSError):
            Path(self._plan.pulse).touch()


def _print(message: str) -> None:
    with suppress(OSError):  # A full disk must not keep the program from being stopped.
        print(message, flush=True)


def _newest_step_in(folder: Path) -> int:
    names = (re.fullmatch(r"step_(\d+)", path.name) for path in folder.glob("step_*"))
    return max((int(name[1]) for name in names if name), default=0)


def _clear_ray() -> None:
    """What the program has detached would hold GPUs against the next attempt, or the next run on these pods."""
    import ray
    from ray.util.placement_group import PlacementGroup

    for each in ray.util.list_named_actors(all_namespaces=True) if ray.is_initialized() else ():
        if not each["name"].startswith("_ray_internal"):  # Such as the one that runs us.
            with suppress(ValueError):
                ray.kill(ray.get_actor(each["name"], each["namespace"]))
    for key, group in ray.util.placement_group_table().items() if ray.is_initialized() else ():
        if group["state"] != "REMOVED":
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(key)))


def _failure(code: int, crew: "NodeAgentGroup") -> Event:
    """The program's own error may be only an echo of what happened to a pod."""
    message = f"The program {_how(code)}"
    for post, health in crew.health(crew.nodes("trainer")):
        if not health:
            return _ended("Failed", f"The trainer pod at {post.address} no longer answers", "PodLost", post.address)
        if health.xids:
            return _ended("Failed", f"A GPU reported Xid {health.xids[0]}. {message}", "GpuFault", post.address)
        if health.oom_kills:
            advice = f"A {post.role} pod ran out of memory; raise spec.cluster.{post.role}.memory"
            return _ended("Failed", advice, "OutOfHostMemory", post.address)
    return _ended("Failed", message, "Crashed" if code < 0 else "Exception")


def _how(code: int) -> str:
    return f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"


def _ended(outcome: str, message: str, cause: str | None = None, address: str | None = None) -> Event:
    return {"kind": "ended", "outcome": outcome, "message": message, "cause": cause, "address": address}


def main() -> int:
    """The one argument is the plan's file, which appears once the code is unpacked."""
    file = Path(sys.argv[1])
    plan = RunnerConfig.load(file.with_name(INTERIM_CONFIG))
    if plan.local:
        exit_with_the_launcher(plan.door)
    else:
        os.umask(0o002)  # The reporter may be another user of our group.
    runner = Runner(plan)
    if not (ending := runner.wait_for(file)):
        plan = RunnerConfig.load(file)
        runner = Runner(plan)
        try:
            ending = json.loads(plan.refusal) if plan.refusal else runner.run()
        except UserError as error:
            ending = _ended("Failed", str(error), "BadInput")
    _print(str(ending["message"]))
    runner.send(ending)
    code = int(ending["outcome"] == "Failed")
    if not plan.local:
        os._exit(code)  # Leaving Ray in order would only hold up the next job.
    return code


if __name__ == "__main__":
    sys.exit(main())
