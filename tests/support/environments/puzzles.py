"""OpenEnv servers for tests. They run in OpenEnv's venv."""

import os
import socket
from pathlib import Path
from typing import Literal

from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Move(Action):
    direction: Literal["left", "right", "raise", "malformed", "crash", "look"]
    steps: int


class Place(Observation):
    position: int
    note: str | None = None


class Corridor(Environment):
    """It admits one session at a time, which is OpenEnv's default. It ends at the position 3."""

    def reset(self, seed=None, path=None, port=None):
        self.position = 0
        self.path = path
        self.port = port
        return Place(position=0, note=f"seed {seed}", metadata={"solution": "right 3"})

    def step(self, action):
        if action.direction == "raise":
            raise RuntimeError("the corridor is broken")
        if action.direction == "malformed":
            return Place(position="nowhere")
        if action.direction == "crash":
            os._exit(1)
        if action.direction == "look":
            return Place(position=0, note=self._view())
        self.position += action.steps if action.direction == "right" else -action.steps
        return Place(position=self.position, reward=action.steps / 4, done=self.position == 3)

    def _view(self):
        """Says whether it reaches the test's own file, port and variables."""
        with socket.socket() as connection:
            reaches_port = connection.connect_ex(("127.0.0.1", self.port)) == 0
        variables = sorted(name for name in os.environ if name.startswith(("TEST_", "NRL_")))
        return f"file {Path(self.path).exists()}, port {reaches_port}, variables {variables}"

    @property
    def state(self):
        return State()


class Safe(MCPEnvironment):
    """Its code is the seed plus 100."""

    def __init__(self):
        server = FastMCP("safe")

        @server.tool
        def peek(drawer: int) -> str:
            """Looks into a drawer."""
            if drawer != 1:
                raise ValueError("no such drawer")
            return f"the code is {self.code}"

        @server.tool
        def unlock(code: int) -> str:
            """Tries a code."""
            self.is_open = code == self.code
            return "open" if self.is_open else "shut"

        super().__init__(server)

    def reset(self, seed=None):
        self.code = seed + 100
        self.is_open = False
        return Observation(metadata={"task": "Open the safe."})

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        if getattr(self, "is_open", False):
            observation.reward = 1.0
            observation.done = True
        return observation

    def _step_impl(self, action, **_):
        raise NotImplementedError

    @property
    def state(self):
        return State()


corridor = create_app(Corridor, Move, Place)
safe = create_app(Safe, CallToolAction, CallToolObservation)
