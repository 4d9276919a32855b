"""`reroll COMMAND`: each command's flags are its options, and its work is the Python function's."""

import contextlib
import ctypes
import io
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from inspect import Signature
from itertools import pairwise
from typing import Any

import cyclopts

import reroll
from reroll.api import COMMANDS
from reroll.cli import results
from reroll.cli.flags import parameters_of, positional_of, with_bare_flags_filled
from reroll.errors import HookError, InputError, RerollError, nearest
from reroll.options.base import Options
from reroll.runs.storage import to_json
from reroll.terminal import log, printable

_UNDER_TORCHRUN = ("train", "sft", "prefer", "reward-model", "eval", "resume")
_FULL_HELP = "--help-all"
_EXIT_SECONDS = 5.0
_FAILED = 1
_BAD_INPUT = 2
_SIGNALLED = 128  # The signal's number is added to this, as a shell does.
_STDOUT = 1
_STDERR = 2


def main() -> None:
    """Run the process's command line, and exit with its code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a model's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    code = run(sys.argv[1:])
    if "--json" in sys.argv:
        # A reward's threads and exit handlers may still print, so send that to standard error, away from the JSON.
        sys.stdout.flush()
        os.dup2(_STDERR, _STDOUT)
    _limit_wait_for_threads(code)
    sys.exit(code)


def _limit_wait_for_threads(code: int) -> None:
    """End the process in a few seconds if other threads remain. Python would wait for ever on a reward that hung."""
    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    if all(thread.daemon for thread in others):
        return
    sys.stdout.flush()
    last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [code])
    last_resort.daemon = True
    last_resort.start()


def run(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit code."""
    handler = _Notices()
    log.addHandler(handler)
    try:
        _check_names(arguments)
        app = _build_app(arguments)
        arguments = ["--help" if argument == _FULL_HELP else argument for argument in arguments]
        arguments = with_bare_flags_filled(arguments)
        app(arguments, exit_on_error=False, print_error=False, result_action="return_value")
    except cyclopts.CycloptsError as error:
        error.verbose = False
        return _fail(_BAD_INPUT, f"{error} `reroll {arguments[0]} --help` shows how to write it.", arguments)
    except _SomeFailed:
        return _FAILED
    except InputError as error:
        return _fail(_BAD_INPUT, str(error), arguments)
    except RerollError as error:
        _show_users_traceback(error)
        return _fail(_FAILED, str(error), arguments)
    except KeyboardInterrupt as stop:
        signal_number = getattr(stop, "signal_number", signal.SIGINT)
        return _fail(_SIGNALLED + signal_number, "Stopped.", arguments)
    finally:
        log.removeHandler(handler)
    return 0


def _check_names(arguments: Sequence[str]) -> None:
    """Refuse an unknown command or flag, with the same advice as an unknown name gets in Python."""
    if not arguments or arguments[0] in ("--help", _FULL_HELP, "-h", "--version"):
        return
    command = arguments[0]
    if command not in COMMANDS:
        raise InputError(
            f"There is no command {command}.{nearest(command, COMMANDS)} `reroll --help` lists them."
        )
    if _torchrun_number("WORLD_SIZE") > 1 and command not in _UNDER_TORCHRUN:
        raise InputError(f"{command} runs in one process. Start it without torchrun.")

    options = Options.commands[command]
    known = {*options.model_fields, "json", "help", "help_all", "recipe"}
    for previous, argument in pairwise(arguments):
        if not argument.startswith("--") or previous == "--stop":  # A stop string may look like a flag.
            continue
        flag, _, _ = argument.partition("=")
        name = flag.removeprefix("--").replace("-", "_")
        if name[:1].isalpha() and name not in known and name.removeprefix("no_") not in known:
            raise InputError(options.unknown(name))


def _build_app(arguments: Sequence[str]) -> cyclopts.App:
    """Build the parser of all commands. Only the command that is being run gets its flags, which saves time."""
    app = cyclopts.App(
        name="reroll",
        help=reroll.__doc__,
        version=reroll.__version__,
        help_format="markdown",
        suppress_keyboard_interrupt=False,
    )
    names = dict.fromkeys(["quickstart", "demo", *COMMANDS])  # A new user starts with one of these two.
    for index, name in enumerate(names):
        options = Options.commands[name]
        is_brief = name == "train" and _FULL_HELP not in arguments
        function = _function_for(options, with_flags=name in arguments[:1], is_brief=is_brief)
        epilogue = (
            f"`reroll {name} {_FULL_HELP}` lists all {len(options.model_fields)} options." if is_brief else ""
        )
        app.command(
            function,
            name=name,
            help=options.__doc__,
            help_epilogue=epilogue,
            sort_key=index,
            version_flags=[],
        )
    return app


def _function_for(options: type[Options], with_flags: bool, is_brief: bool) -> Callable[..., None]:
    """Return the function that Cyclopts calls for a command. Cyclopts reads the flags from its signature."""

    def function(first: Any = None, /, *, json: bool = False, **flags: Any) -> None:
        keywords = _keywords(options.command, first, flags)
        _perform(options.command, keywords, as_json=json)

    parameters = parameters_of(options, with_flags, is_brief)
    function.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return function


def _keywords(command: str, positional: Any, flags: dict[str, Any]) -> dict[str, Any]:
    """Turn a command line's positional argument and flags into keywords for the command's Python function."""
    keywords = {name: value for name, value in flags.items() if value is not None}
    option = positional_of(command).option
    if positional is not None:
        if option == "data" and positional.endswith(".toml"):
            option = "recipe"
        keywords[option] = positional
    if option in ("run", "model") and option not in keywords:
        raise InputError(f"{command} needs a run folder: `reroll {command} RUN`.")
    return keywords


def _perform(command: str, keywords: dict[str, Any], as_json: bool) -> None:
    """Call a command's Python function, and on the main rank print its result."""
    redirection = _standard_output_to_standard_error() if as_json else contextlib.nullcontext()
    with redirection:
        result = COMMANDS[command](**keywords)
    if _torchrun_number("RANK") > 0:
        return

    if isinstance(result, reroll.Run):
        result = results.summarise_run(result)
    if as_json:
        print(to_json(result))
    else:
        results.show(command, result)
    if result.get("failed"):
        raise _SomeFailed


@contextlib.contextmanager
def _standard_output_to_standard_error() -> Iterator[None]:
    """Send all standard output to standard error, so that a reward or its subprocesses cannot spoil the JSON."""
    sys.stdout.flush()
    real_stdout = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)  # This flushes what C libraries have buffered.
        os.dup2(real_stdout, _STDOUT)
        os.close(real_stdout)


def _torchrun_number(variable: str) -> int:
    """Return the number that torchrun has put in an environment variable, or 0 without torchrun."""
    if "RANK" not in os.environ:
        return 0
    return int(os.environ.get(variable, 0))


def _show_users_traceback(error: RerollError) -> None:
    """Print the traceback of the user's own reward or hook, if one of them caused the error."""
    if isinstance(error, reroll.RewardError | HookError) and error.__cause__ is not None:
        lines = traceback.format_exception(error.__cause__)
        print(printable("".join(lines)), file=sys.stderr)


def _fail(code: int, message: str, arguments: Sequence[str]) -> int:
    """Print an error, as JSON too if the command line asks for that, and return the exit code."""
    print(f"reroll: {printable(message)}", file=sys.stderr)
    if "--json" in arguments and _torchrun_number("RANK") == 0:
        print(to_json({"error": message}))
    return code


class _SomeFailed(Exception):
    """Part of a command failed. Its result has been printed, and names those parts."""


class _Notices(logging.Handler):
    """Prints the library's warnings to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        # The stream is looked up each time, since a live bar replaces it.
        print(f"reroll: {record.getMessage()}", file=sys.stderr)
