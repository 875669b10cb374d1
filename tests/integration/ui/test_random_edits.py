"""Random edits and switches, against a plain model of what the manifest must be."""

import copy
import random
from functools import reduce

import pytest
import yaml

from tests.support.common import EXAMPLES
from tests.support.ui import browser
from tests.support.ui.latency import slow_network

EXAMPLE = EXAMPLES["megatron.yaml"]
BEGINNER = None
ONLINE = ("grpo", "ppo", "rloo")
ALGORITHMS = (*ONLINE, "dpo", "sft")
ALGORITHM = "spec.algorithm.name"
LORA = "spec.model.lora"
LORA_RANK = "spec.model.lora.rank"
CHECKBOXES = ("spec.training.recomputeActivations", "spec.training.offload")  # Both are off by default.
# The algorithms that use each of these. All algorithms use the rest.
USED_BY = {
    "spec.rewards": ONLINE,
    "spec.rollout": ONLINE,
    "spec.cluster.rollout": ONLINE,
    "spec.algorithm.groupSize": ONLINE,
    "spec.algorithm.critic": ("ppo",),
    "spec.algorithm.beta": ("dpo",),
}


def word(rng):
    text = "".join(rng.choices("abcdrxyz", k=rng.randint(1, 12)))
    return text, text


def prose(rng):
    text = "".join(rng.choices("ar é:#'\"<&\n", k=rng.randint(1, 12)))
    return text, text


def whole_number(rng):
    number = rng.randint(9001, 9999)  # No default is among these, since the manifest would leave it out.
    return str(number), number


def fraction(rng):
    text = f"{rng.randint(101, 999)}1e-7"
    return text, float(text)


def words(rng):
    first = word(rng)[0]
    second = word(rng)[0]
    return f"[a{first}, b{second}]", [f"a{first}", f"b{second}"]


# The tabs that have each input, and what gives a text for it with the value that the text means.
TEXT_INPUTS = {
    "metadata.name": ((BEGINNER, "Run"), word),
    "spec.model.name": ((BEGINNER, "Run"), word),
    LORA_RANK: (("Run",), whole_number),
    "spec.algorithm.groupSize": (("Algorithm",), whole_number),
    "spec.algorithm.beta": (("Algorithm",), fraction),
    "spec.algorithm.critic.learningRate": (("Algorithm",), fraction),
    "spec.data.train.subset": ((BEGINNER, "Data"), word),
    "spec.data.systemPrompt": (("Data",), prose),
    "spec.training.steps": (("Training",), whole_number),
    "spec.training.learningRate": (("Training",), fraction),
    "spec.rollout.maxNewTokens": (("Rollout",), whole_number),
    "spec.rollout.stop": (("Rollout",), words),
    "spec.cluster.trainer.replicas": ((BEGINNER, "Hardware"), whole_number),
    "spec.cluster.rollout.gpuType": (("Hardware",), word),
}


def leaves(value, path=""):
    """Returns the values by their paths. A list counts as one value."""
    if not isinstance(value, dict) or (path == LORA and not value):
        return {path: value}
    by_key = [leaves(item, f"{path}.{key}".removeprefix(".")) for key, item in value.items()]
    return reduce(dict.__or__, by_key, {})


class User:
    """Does random things to a form, and to the model: every value by its path, whether it is in use or not."""

    def __init__(self, form, seed):
        self.form = form
        self.rng = random.Random(seed)
        self.values = leaves(yaml.safe_load(EXAMPLE.read_text())) | {ALGORITHM: "grpo"}
        self.has_lora = False
        self.env = []
        self.tab = BEGINNER

    def is_used(self, path):
        if path.startswith(LORA):
            return self.has_lora
        return all(self.values[ALGORITHM] in users for section, users in USED_BY.items() if path.startswith(section))

    def check(self, manifest):
        expected = {path: value for path, value in self.values.items() if self.is_used(path)}
        if self.has_lora and LORA_RANK not in expected:
            expected[LORA] = {}
        if self.env:
            expected["spec.env"] = copy.deepcopy(self.env)
        assert {ALGORITHM: "grpo"} | leaves(manifest) == expected

    def act(self):
        actions = [self.type] * 5 + [self.edit_env] * 3 + [self.choose_algorithm] * 2
        self.rng.choice([*actions, self.tick, self.switch_lora, self.wander])()

    def go_to(self, *tabs):
        if self.tab not in tabs:
            self.tab = self.rng.choice(tabs)
            self.form.show(self.tab)

    def wander(self):
        for _ in range(3):
            self.go_to(self.rng.choice([BEGINNER, "Run", "Training", "Rollout", "Hardware"]))

    def type(self):
        path = self.rng.choice([path for path in TEXT_INPUTS if self.is_used(path)])
        tabs, generate = TEXT_INPUTS[path]
        self.go_to(*tabs)
        if self.rng.random() < 0.2:
            self.form.type(path, "")
            self.values.pop(path, None)
        else:
            text, self.values[path] = generate(self.rng)
            self.form.type(path, text)

    def choose_algorithm(self):
        self.go_to(BEGINNER, "Algorithm")
        self.values[ALGORITHM] = self.rng.choice(ALGORITHMS)
        self.form.choose(ALGORITHM, self.values[ALGORITHM])

    def tick(self):
        path = self.rng.choice(CHECKBOXES)
        self.go_to("Training")
        if not self.values.pop(path, False):
            self.values[path] = True
        self.form.tick(path, path in self.values)

    def switch_lora(self):
        self.go_to("Run")
        self.has_lora = not self.has_lora
        self.form.tick(LORA, self.has_lora)

    def edit_env(self):
        """Makes several edits in a row, so that one meets the list as it was before the last."""
        self.go_to("Code")
        for _ in range(3):
            index = self.rng.randrange(len(self.env)) if self.env else None
            action = self.rng.choice(["add", "remove", "type", "type"]) if len(self.env) > 1 else "add"
            if action == "add":
                self.form.add("spec.env")
                self.env.append({})
            elif action == "remove":
                self.form.remove(f"spec.env[{index}]")
                del self.env[index]
            else:
                text, self.env[index]["value"] = prose(self.rng)
                self.form.type(f"spec.env[{index}].value", text)


class BrowserForm:
    """Drives the form in Chromium. It never waits for the form to catch up, only for the element that it uses."""

    def __init__(self, page, rng):
        self.page = page
        self.rng = rng

    def show(self, tab):
        browser.button(self.page, "Expert" if tab else "Beginner").click()
        if tab:
            self.page.get_by_role("tab", name=tab, exact=True).click()

    def type(self, path, text):
        is_env = path.startswith("spec.env[")
        text_input = self._env_item(path).locator("textarea") if is_env else browser.field(self.page, path)
        text_input.click()
        self.page.keyboard.press("Control+a")
        self.page.keyboard.press("Delete")
        self.page.keyboard.type(text, delay=self.rng.choice([0, 0, 20, 80]))  # To whatever has the focus.

    def choose(self, path, text):
        browser.field(self.page, path).select_option(text)

    def tick(self, path, _checked):
        browser.field(self.page, path).click()

    def add(self, _path):
        browser.button(self.page, "Add to env").click()

    def remove(self, path):
        self._env_item(path).get_by_role("button", name="Remove").click()

    def _env_item(self, path):
        """Finds the item by its position on the screen, as a user finds it."""
        index = int(path.partition("[")[2].partition("]")[0])
        return self.page.locator('[data-path="spec.env"] > .widgets > .item').nth(index)


@pytest.mark.parametrize("seed", range(2))
def test_the_manifest_follows_random_edits(seed, open_form, no_cluster):
    form = open_form(EXAMPLE)
    user = User(form, seed)
    for _ in range(40):
        user.act()
        user.check(form.manifest)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with browser.served(tmp_path_factory.mktemp("home"), "-f", str(EXAMPLE), PATH="") as address:
        yield address


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_the_manifest_follows_random_edits_in_chromium_with_latency(seed, address):
    rng = random.Random(-seed)
    with slow_network(address) as network, browser.chromium(network.address) as page:
        page.goto(network.address)
        user = User(BrowserForm(page, rng), seed)
        for _ in range(40):
            network.round_trip_seconds = rng.choice([0, 0.1, 0.1, 0.1, 0.5])
            network.jitter_seconds = rng.choice([0, 0.1])
            user.act()
            draw = rng.random()
            if draw < 0.25:
                user.check(rng.choice([browser.download, browser.copy])(page))
            elif draw < 0.28:
                page.reload()
            elif draw < 0.31:
                page.get_by_role("link", name="Runs").click()
                page.get_by_text("There are no runs").wait_for()
                page.get_by_role("link", name="New run").click()
        user.check(browser.download(page))

        browser.settle(page)
        user.check(yaml.safe_load(browser.shown_manifest(page).text_content()))
        for path in filter(user.is_used, TEXT_INPUTS):
            user.go_to(*TEXT_INPUTS[path][0])
            text = browser.field(page, path).input_value()
            value = user.values.get(path, "")
            assert {str: str, list: yaml.safe_load}.get(type(value), float)(text) == value
