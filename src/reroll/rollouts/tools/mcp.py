"""The tools of an MCP server, which is a command that we start or a URL. All episodes share one connection to it."""

import json
import os
import shlex
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from anyio.from_thread import start_blocking_portal

from reroll.errors import InputError, first_line
from reroll.rollouts.tools.described import DescribedTool, ServerError, ServerLost
from reroll.rollouts.tools.outputs import ServerReply
from reroll.terminal import log
from reroll.urls import check_server_url

_QUOTED_LOG_BYTES = 500


class McpServer:
    """A connection to an MCP server. Its `tools` may be called from any thread until it is closed."""

    def __init__(self, target: str, timeout: float) -> None:
        """Connect to the URL or start the command, and list its tools. `timeout` is for each reply, in seconds."""
        self._name = f"mcp:{target}"
        self._exits = ExitStack()
        # A command's standard error goes here, where it cannot break up the progress display.
        self._log = self._exits.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        try:
            # The client needs an event loop for as long as it lives, and a portal runs one on a thread of its own.
            self._portal = self._exits.enter_context(start_blocking_portal())
            client = self._make_client(target, timeout)
            self._client = self._exits.enter_context(self._portal.wrap_async_context_manager(client))
            self.tools = self._list_tools()
        except BaseException as error:
            stderr_quote = self._quote_of_stderr()
            self.close()
            if isinstance(error, InputError) or not isinstance(error, Exception):
                raise
            raise InputError(
                f"tools: {self._name} does not answer as an MCP server: {_cause(error)}.{stderr_quote} "
                "Check the command or the URL. If the server is slow to start, raise tool_timeout."
            ) from None

    def close(self) -> None:
        """End the connection, and the server too if it is a command."""
        try:
            self._exits.close()
        except Exception as error:
            log.warning("%s did not close cleanly: %s.", self._name, _cause(error))

    def _make_client(self, target: str, timeout: float) -> Any:
        """Return a client for a URL or for a command, which has yet to connect."""
        try:
            from mcp import Client, StdioServerParameters
            from mcp.client.stdio import stdio_client
        except ImportError:
            raise InputError(
                "tools: an MCP server needs the package mcp, from 2.4 on. Install reroll[mcp]."
            ) from None

        if target.startswith(("http://", "https://")):
            check_server_url(target, "tools", example="mcp:http://HOST:PORT/mcp")
            return Client(target, read_timeout_seconds=timeout, keep_open_on_network_error=True)

        words = [os.path.expanduser(word) for word in shlex.split(target)]
        if not words:
            raise InputError(
                'tools: `mcp:` names no server. Write a URL, or a command as in "mcp:python server.py".'
            )
        program, *arguments = words
        command = StdioServerParameters(command=program, args=arguments, env=dict(os.environ))
        return Client(stdio_client(command, errlog=self._log), read_timeout_seconds=timeout)

    def _list_tools(self) -> list[DescribedTool]:
        """Fetch every page of the server's tools, each with the server's own schema."""
        page = self._portal.call(self._client.list_tools)
        listed = list(page.tools)
        while page.next_cursor:
            page = self._portal.call(partial(self._client.list_tools, cursor=page.next_cursor))
            listed += page.tools
        if not listed:
            raise InputError(f"tools: {self._name} has no tools. Check that it is the right server.")
        return [
            DescribedTool(tool.name, tool.description, tool.input_schema, partial(self._call, tool.name))
            for tool in listed
        ]

    def _call(self, name: str, arguments: dict[str, Any]) -> str | ServerReply:
        """Call a tool on the server, and return its result."""
        from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError, SessionNotFoundError

        try:
            result = self._portal.call(self._client.call_tool, name, arguments)
        except (ConnectionClosedError, RequestTimeoutError, SessionNotFoundError) as error:
            raise ServerLost(
                f"{self._name} does not answer: {first_line(error)}.{self._quote_of_stderr()}"
            ) from None
        return read_result(result.model_dump(mode="json"))

    def _quote_of_stderr(self) -> str:
        """Return a sentence that quotes the last line of a command's standard error, or "" if it wrote none."""
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), _QUOTED_LOG_BYTES, max(0, size - _QUOTED_LOG_BYTES))
        lines = tail.decode(errors="replace").strip().splitlines()
        return f" Its last line was {lines[-1].strip()!r}." if lines else ""


def read_result(result: Any) -> str | ServerReply:
    """Return the text of an MCP tool's result, which is given as JSON, with its images if it has any."""
    text = result_as_text(result)
    blocks = result.get("content") if isinstance(result, Mapping) else None
    if not isinstance(blocks, list) or not any(map(_is_image_block, blocks)):
        return text
    parts: list[str | dict[str, Any]] = []
    for block in blocks:
        if _is_image_block(block):
            parts.append({"type": "image", "url": f"data:;base64,{block['data']}"})
        else:
            parts.append(_block_as_text(block) + "\n")
    return ServerReply(text, parts)


def _is_image_block(block: Mapping[str, Any]) -> bool:
    return block.get("type") == "image" and bool(block.get("data"))


def result_as_text(result: Any) -> str:
    """Return the text of an MCP tool's result, which is given as JSON. A result that is an error is raised."""
    if not isinstance(result, Mapping) or not isinstance(result.get("content"), list):
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)

    text = "\n".join(map(_block_as_text, result["content"]))
    if not text and result.get("structured_content"):
        text = json.dumps(result["structured_content"], ensure_ascii=False)
    if result.get("is_error"):
        raise ServerError(text)
    return text


def _block_as_text(block: Mapping[str, Any]) -> str:
    """Return the text of one block of a result. Any other block, such as audio, is only named."""
    content = block.get("resource") or block
    if content.get("text") is not None:
        return str(content["text"])
    if content.get("uri"):
        return f"[{block['type']}: {content['uri']}]"
    return f"[{block['type']}]"


def _cause(error: BaseException) -> str:
    """Return the first line of an error. The client wraps its errors in groups, which say nothing themselves."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return first_line(error)
