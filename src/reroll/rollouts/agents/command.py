"""An agent that is a program of its own. It gets the row on standard input, and prints its reward last."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import IO

import psutil

from reroll.errors import InputError, excerpt
from reroll.images.image import Image
from reroll.images.values import with_each_image
from reroll.records import Example
from reroll.rollouts.agents.base import Assignment, Finish, Outcome, Stop, outcome_of
from reroll.runs import storage

_TAIL_BYTES = 4096  # of a program's output, in which its last line is looked for
_PROCESSES_A_CORE = 4


class CommandAgent:
    def __init__(self, command: str) -> None:
        """Split a command into words as a shell would, and check that its program exists. No shell runs it."""
        self.default_concurrency = _PROCESSES_A_CORE * (os.cpu_count() or 1)
        try:
            self._arguments = [os.path.expanduser(word) for word in shlex.split(command)]
        except ValueError as error:
            raise InputError(f"agent: the command {excerpt(command)} cannot be read: {error}.") from None
        if not self._arguments:
            raise InputError(
                'agent: `command:` names no program. Write one, as in "command:python agent.py".'
            )
        if shutil.which(self._arguments[0]) is None:
            raise InputError(
                f"agent: there is no program {excerpt(self._arguments[0])} that can be run. Check its path, "
                'or name its interpreter, as in "command:python agent.py".'
            )

    def check(self, examples: Sequence[Example]) -> None:
        """Accept every row, since a command gets its row whole, as JSON."""

    def named_columns(self, example: Example) -> set[str]:
        """Return all of a row's columns, since there is no telling which of them a command reads."""
        return set(example.columns)

    def parameter_columns(self, example: Example) -> set[str]:
        """Return no columns, since a command has no parameters that could name them."""
        return set()

    def start(self, assignment: Assignment, finish: Finish) -> Stop:
        """Start the command for one episode, and return a function that kills it.

        A thread waits for the process to exit, and then calls `finish` with its reward or its failure.
        """
        # Files take the place of pipes, which a process that the program leaves behind could hold open.
        with ExitStack() as stack:
            stdin, stdout, stderr = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))
            row = with_each_image(assignment.example.columns, Image.as_url)
            stdin.write(json.dumps(storage.json_ready(row)).encode() + b"\n")
            stdin.seek(0)
            try:
                process = subprocess.Popen(
                    self._arguments,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    env=_environment(assignment),
                    start_new_session=True,
                )
            except OSError as error:
                finish(Outcome(failure=f"the agent's command could not start: {error}"))
                return lambda: None
            files = stack.pop_all()  # From here on, the waiting thread closes them.

        def wait() -> None:
            with files:
                process.wait()
                _kill_group(process.pid)
                outcome = _outcome(process.returncode, _last_line(stdout), _last_line(stderr))
            finish(outcome)

        waiter = threading.Thread(target=wait, name="reroll-agent", daemon=True)
        waiter.start()

        def kill() -> None:
            if process.returncode is None:
                _kill_descendants(process.pid)
                process.kill()
            waiter.join()

        return kill


def _environment(assignment: Assignment) -> dict[str, str]:
    """Return a command's environment variables: this process's, plus the endpoint's URL and key, with no proxy."""
    unproxied = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    no_proxy = f"{unproxied},127.0.0.1" if unproxied else "127.0.0.1"
    return dict(
        os.environ,
        OPENAI_BASE_URL=assignment.base_url,
        OPENAI_API_BASE=assignment.base_url,  # LangChain and LiteLLM read this older name first.
        OPENAI_API_KEY=assignment.api_key,
        REROLL_SEED=str(assignment.seed),
        NO_PROXY=no_proxy,
        no_proxy=no_proxy,
    )


def _kill_group(leader: int) -> None:
    """Kill the processes that a program has left behind in its process group."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _kill_descendants(pid: int) -> None:
    """Kill the processes that a running program has started, even those in groups of their own."""
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()


def _last_line(file: IO[bytes]) -> str:
    """Return the last line of a file that is not blank, or "" if there is none."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - _TAIL_BYTES))
    lines = file.read().decode(errors="replace").strip().splitlines()
    return lines[-1].strip() if lines else ""


def _outcome(exit_code: int, last_output: str, last_error: str) -> Outcome:
    """Turn a program's exit code and its last lines on stdout and stderr into a reward or a failure."""
    if exit_code:
        return Outcome(
            failure=f"the agent's command exited with code {exit_code}: {last_error[:300] or 'no message'}"
        )
    reward_of_word = {"": None, "none": None, "null": None, "true": 1.0, "false": 0.0}
    if last_output.lower() in reward_of_word:
        return Outcome(reward_of_word[last_output.lower()])
    try:
        return outcome_of(float(last_output))
    except ValueError:
        return Outcome(failure=f"the agent's last line of output is {excerpt(last_output)}, and not a reward")
