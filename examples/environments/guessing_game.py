"""An OpenEnv server for a game of guessing a number. It knows nothing of nrl."""

import random
import re

from openenv.core.env_server import Action, Environment, Observation, State, create_app


class Guess(Action):
    text: str


class Hint(Observation):
    text: str


class GuessingGame(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, highest=9):
        self.secret = random.Random(seed).randint(1, highest)
        return Hint(text=f"Guess my number from 1 to {highest}.")

    def step(self, action):
        digits = re.search(r"[0-9]{1,9}", action.text)
        if not digits:
            return Hint(text="Say a number.", reward=-0.2)
        guess = int(digits[0])
        if guess == self.secret:
            return Hint(text="Right.", reward=1.0, done=True)
        return Hint(text="Higher." if guess < self.secret else "Lower.", reward=-0.1)

    @property
    def state(self):
        return State()


app = create_app(GuessingGame, Guess, Hint, max_concurrent_envs=256)
