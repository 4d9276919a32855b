"""Gymnasium's form, TextArena's, tools that bring their own schemas, and the text that names a server."""

import sys
import threading
from functools import partial
from pathlib import Path

import pytest

import reroll
from reroll.options import paths
from reroll.options.training import TrainOptions
from reroll.rollouts.tools.described import BadArguments, ServerError, tool_from_pair
from reroll.rollouts.tools.functions import call_tool, describe_tools
from reroll.rollouts.tools.mcp import result_as_text
from tests.rollouts.scripted import call, play

END = "<|im_end|>"
DONE = "Done." + END


def replies_in(chat):
    return [message["content"] for message in chat if message["role"] != "assistant"]


class Gym:
    def reset(self, *, seed=None, options=None):
        self.seed = seed
        return f"Game {seed}.", {"answer": "three", "suffix": "Your move."}

    def step(self, action):
        return f"Not {action}.", 0.5, action == "three", action == "stop", {"answer": "three"}

    def sample_random_action(self):
        return "one"


class Wrapper:
    def __init__(self):
        self.unwrapped = Gym()
        self.step = self.unwrapped.step

    def reset(self, **keywords):
        return self.unwrapped.reset(**keywords)


@pytest.mark.parametrize(("environment", "last"), [(Gym, "three"), (Wrapper, "stop")])
def test_gymnasiums_form_is_played(monkeypatch, environment, last):
    rows = [{"prompt": "Play.", "seed": 4}]
    run, (seen,) = play(monkeypatch, ["one" + END, last + END], environment=environment, data=rows)
    assert seen["prompts"][0] == [{"role": "user", "content": "Play.\n\nGame 4.\nYour move."}]
    assert replies_in(seen["completions"][0]) == ["Not one."]
    assert (run.metrics[0]["reward/environment"], run.metrics[0]["turns"]) == (1, 2)


def test_a_tool_that_is_named_step_stays_a_tool(monkeypatch):
    class Walker:
        resets = 0

        def reset(self):
            self.resets += 1
            return " Walk."

        def step(self, length: int) -> str:
            """Walk on."""
            return f"Walked {length}."

    _, (seen,) = play(monkeypatch, [call("step", '{"length": 2}'), DONE], environment=Walker)
    assert replies_in(seen["completions"][0]) == ["Walked 2."]
    assert [walker.resets for walker in seen["environments"]] == [1, 1]


@pytest.mark.parametrize("is_annotated", [True, False])
def test_a_step_that_cannot_be_gymnasiums_stays_a_tool_although_reset_gives_a_pair(monkeypatch, is_annotated):
    class Annotated(Unrewarded):
        def reset(self):
            return " Walk.", {}

        def step(self, x: int, y: int = 0) -> str:
            """Walk on."""
            return f"At {x}, {y}."

    class TwoArguments(Annotated):
        def step(self, x: int, y: int):
            """Walk on."""
            return super().step(x, y)

    environment = Annotated if is_annotated else TwoArguments
    _, (seen,) = play(monkeypatch, [call("step", '{"x": 2, "y": 3}'), DONE], environment=environment)
    assert replies_in(seen["completions"][0]) == ["At 2, 3."]


class Maze:
    def reset(self):
        return " Walk.", {}


class ReturnsRecord(Maze):
    def step(self, way: str) -> dict[str, str]:
        """Walk on."""
        return {"went": way}


class TakesNumber(Maze):
    def step(self, way: int):
        """Walk on."""
        return {"went": str(way)}


class Graded(Maze):
    def step(self, way: str):
        """Walk on.

        Args:
            way: Which.
        """
        return {"went": way}

    def get_reward(self):
        return 1.0


class GradedTable(Graded):
    def reset(self, num_players=2):
        return " Walk."

    def get_observation(self) -> str:
        """Look around."""

    def close(self):
        pass


@pytest.mark.parametrize("environment", [ReturnsRecord, TakesNumber, Graded, GradedTable])
def test_a_class_of_tools_that_looks_like_a_game_keeps_its_tools(monkeypatch, environment):
    _, (seen,) = play(monkeypatch, [call("step", '{"way": "7"}'), DONE], environment=environment)
    assert replies_in(seen["completions"][0]) == ["{'went': '7'}"]


def test_a_game_with_a_helper_named_get_reward_is_played(monkeypatch):
    class Helped(Gym):
        def get_reward(self):
            return 9.0

    run, _ = play(monkeypatch, ["three" + END], environment=Helped)
    assert run.metrics[0]["reward/environment"] == 0.5


def test_a_game_whose_reset_hangs_is_closed():
    closed = threading.Event()

    class Stuck(Gym):
        def reset(self):
            closed.wait(timeout=10)

        def close(self):
            closed.set()

    with pytest.raises(reroll.InputError, match="tool_timeout"):
        reroll.train(model="absent", environment=Stuck, tool_timeout=0.3)
    assert closed.is_set()


def test_a_row_whose_seed_is_empty_gets_its_groups(monkeypatch):
    _, (seen,) = play(monkeypatch, ["three" + END], environment=Gym, data=[{"prompt": "Play.", "seed": None}])
    (seed,) = {game.seed for game in seen["environments"]}
    assert isinstance(seed, int)


class OldGym(Gym):
    def reset(self):
        return "Go."


class Pendulum(Gym):
    def reset(self):
        return (0.1, 0.2), {}


class Unrewarded:
    pass


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        (OldGym, "cannot be described"),
        (Pendulum, "and not text"),
        (Unrewarded, "reward is required"),
        (Gym(), "is not a class"),
    ],
)
def test_a_class_that_cannot_be_used_is_told_the_protocols(environment, cause):
    with pytest.raises(reroll.InputError, match=f"{cause}.*Gymnasium.*TRL.*skyrl-gym.*TextArena.*openenv:"):
        reroll.train(model="absent", data=["Go."], environment=environment)


def test_an_environment_that_writes_no_prompt_needs_data():
    with pytest.raises(reroll.InputError, match="data is required: the environment writes no prompt"):
        reroll.train(model="absent", environment=Unrewarded)


def test_a_textarena_game_shows_only_what_is_new_and_pays_when_it_closes(monkeypatch):
    class Game:
        closes = 0

        def reset(self, num_players, seed=None):
            self.history = f"Game {seed} for {num_players}."

        def get_observation(self):
            return 0, self.history

        def step(self, action):
            self.history += f"\nNot {action}."
            return action == "[3]", {}

        def close(self):
            self.closes += 1
            return {0: 0.75}, {}

    turns = ["<think>[3]?</think>[1]" + END, "[2]" + END, "[3]" + END]
    run, (seen,) = play(monkeypatch, turns, environment=Game, data=[{"prompt": "", "seed": 4}])
    assert seen["prompts"][0] == [{"role": "user", "content": "Game 4 for 1."}]
    assert replies_in(seen["completions"][0]) == ["Not [1].", "Not [2]."]
    assert run.metrics[0]["reward/environment"] == 0.75
    assert [game.closes for game in seen["environments"]] == [1, 1]


ARGUMENTS = {"type": "object", "properties": {"from": {"type": "integer"}}, "required": ["from"]}
DEFINITION = {"name": "double", "description": "Double it.", "parameters": ARGUMENTS}
SCHEMA = {"type": "function", "function": DEFINITION}


def double(**arguments):
    """Double it."""
    return 2 * arguments["from"]


@pytest.mark.parametrize(
    "schema", [SCHEMA, DEFINITION, {"type": "function", **DEFINITION}, {"inputSchema": ARGUMENTS}, ARGUMENTS]
)
def test_a_pair_takes_a_schema_in_any_usual_form(schema):
    tool = tool_from_pair(schema, double)
    assert describe_tools({"double": tool}) == [SCHEMA]
    assert call_tool(tool, {"from": 4})["content"] == "8"
    with pytest.raises(BadArguments, match="from: 'x' is not of type 'integer'"):
        call_tool(tool, {"from": "x"})


def test_a_pair_keeps_what_partial_has_bound():
    def scale(factor, **arguments):
        """Scale it."""
        return factor * arguments["from"]

    tool = tool_from_pair(ARGUMENTS, partial(scale, factor=2))
    assert call_tool(tool, {"from": 4})["content"] == "8"
    with pytest.raises(BadArguments, match="factor: there is no such argument"):
        call_tool(tool, {"from": 4, "factor": 100})
    assert tool.schema["function"]["description"] == "Scale it."


PAIR = (SCHEMA, double)


@pytest.mark.parametrize("tools", [[PAIR], PAIR, f"{__name__}:PAIR"], ids=["listed", "bare", "named"])
def test_a_pair_is_a_tool(monkeypatch, tools):
    _, (seen,) = play(monkeypatch, [call("double", '{"from": 4}'), DONE], tools=tools)
    assert replies_in(seen["completions"][0]) == ["8"]


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        (({"name": "f", "parameters": {"type": "thing"}}, double), "the schema of f is not valid"),
        ((double, SCHEMA), "a pair of a JSON schema and a function"),
        ("mcp:", "names no server"),
        ("mcp:./no-such-server --stdio", "does not answer as an MCP server"),
    ],
)
def test_a_tool_that_cannot_be_used_is_refused_before_the_model_loads(tool, message):
    with pytest.raises(reroll.InputError, match=message):
        reroll.train(model="absent", data=["Go."], reward="math", tools=[tool])


def test_a_prefix_that_names_a_function_of_a_module_is_no_prefix(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", sys.modules["tests.rollouts.scripted"])
    monkeypatch.setitem(sys.modules, "openenv", sys.modules[__name__])
    turns = [call("add", '{"a": 2, "b": 3}'), "three" + END]
    run, (seen,) = play(monkeypatch, turns, tools=["mcp:add"], environment="openenv:Gym")
    assert (replies_in(seen["completions"][0]), run.metrics[0]["reward/environment"]) == (["5"], 0.5)


def test_an_mcp_result_is_read_as_text():
    blocks = [
        {"type": "text", "text": "a"},
        {"type": "resource", "resource": {"uri": "file:///b", "text": "b"}},
        {"type": "audio", "data": "AAAA"},
    ]
    assert result_as_text({"content": blocks}) == "a\nb\n[audio]"
    assert result_as_text({"content": [], "structured_content": {"sum": 5}}) == '{"sum": 5}'
    assert result_as_text({"content": "a page"}) == '{"content": "a page"}'
    with pytest.raises(ServerError, match=r"^a$"):
        result_as_text({"content": blocks[:1], "is_error": True})


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("mcp:bin/python server.py --root .", "mcp:{here}/bin/python {here}/server.py --root {here}"),
        ("command:./server.py --root=bin/python", "command:{here}/server.py --root={here}/bin/python"),
        ("command:python -m absent absent.py", "command:python -m absent absent.py"),
        ("command:python -m server", "command:env -C {here} python -m server"),
        ("mcp:bin/python -m bin.server", "mcp:env -C {here} {here}/bin/python -m bin.server"),
        ("mcp:serve --database=bin/new.db", "mcp:env -C {here} serve --database=bin/new.db"),
        ("mcp:env -C bin python server.py", "mcp:env -C {here}/bin python server.py"),
        ("mcp:http://127.0.0.1:8000/mcp", "mcp:http://127.0.0.1:8000/mcp"),
        ("openenv:http://127.0.0.1:8000", "openenv:http://127.0.0.1:8000"),
        ("mcp:add", "{here}/mcp.py:add"),
    ],
)
def test_a_commands_paths_are_found_from_another_folder(spec, expected):
    Path("bin").mkdir()
    Path("bin/python").symlink_to(sys.executable)
    Path("server.py").touch()
    Path("mcp.py").touch()
    names = TrainOptions.named_by("tools")
    anchored = paths.anchored(names, spec, ".")
    assert anchored == expected.format(here=Path.cwd())
    assert paths.anchored(names, anchored, "bin") == anchored
