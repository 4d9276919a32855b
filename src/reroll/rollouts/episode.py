"""One episode: the model takes a turn, its tools or its environment answer, and so on until one of them ends it."""

import re
from dataclasses import dataclass, replace
from typing import Any

from reroll.conversation.calls.parser import ParsedTurn, ToolParser
from reroll.conversation.completions import as_message
from reroll.conversation.observations import Observations
from reroll.errors import BadRow, excerpt
from reroll.records import Completion, Ending, Episode, Message, Prompt, Sequence, Turn
from reroll.rollouts.envs.base import Step
from reroll.rollouts.envs.threaded import ThreadedEnv
from reroll.rollouts.loop import CallFailed
from reroll.rollouts.tools.described import ServerLost
from reroll.sampling.client import Client
from reroll.usercode.calls import CallTimeout

_LONGEST_CAUSE = 300  # characters of an error that are kept
_CUT_OFF = "Your turn was too long, and was cut off before you had acted."


@dataclass(frozen=True)
class EpisodeConfig:
    """What all episodes of a task share."""

    tokenizer: Any
    parser: ToolParser | None
    observations: Observations
    max_turns: int | None
    max_turn_tokens: int | None
    temperature: float


async def run_episode(client: Client, env: ThreadedEnv, prompt: Prompt, config: EpisodeConfig) -> Episode:
    """Play an episode from its prompt to its end. The environment has already been reset."""
    episode = Episode(prompt.example.prompt, [Sequence(prompt.ids, temperature=config.temperature)])
    try:
        episode.ending = await _take_turns(episode, client, env, prompt, config)
        if env.has_steps:
            episode.own_reward = sum(turn.reward for turn in episode.turns)
        elif env.has_reward:
            episode.own_reward = await env.final_reward()
    except Exception as error:
        fail(episode, "a tool or the environment failed", error)
    finally:
        client.close()
    return episode


def fail(episode: Episode, what_happened: str, error: BaseException) -> None:
    """Mark an episode as failed. It keeps its messages for the log, and loses its tokens."""
    cause = error.error if isinstance(error, CallFailed) else error
    explains_itself = isinstance(cause, CallTimeout | BadRow | ServerLost)
    kind = "" if explains_itself else f"{type(cause).__name__}: "
    episode.failure = f"{what_happened}: {kind}{str(cause)[:_LONGEST_CAUSE]}"
    episode.ending = Ending.FAILED
    episode.sequences = []


async def _take_turns(
    episode: Episode, client: Client, env: ThreadedEnv, prompt: Prompt, config: EpisodeConfig
) -> Ending:
    """Let the model and its tools or its environment take turns, and return how the episode ended."""
    (sequence,) = episode.sequences  # Only an agent's episode can have more than one token sequence.
    while True:
        context = sequence.tokens
        turn = await client.generate(context)
        parsed = _parse(turn, replace(prompt, ids=context), env, config)
        _record_turn(episode, turn, parsed.message)

        # An environment with steps answers a turn that `max_turn_tokens` has cut, and the episode goes on.
        is_only_turn_cut = env.has_steps and len(turn.ids) == config.max_turn_tokens and client.room > 0
        is_out_of_tokens = turn.truncated and not is_only_turn_cut
        is_last = is_out_of_tokens or len(episode.turns) == config.max_turns

        # Even the last turn is answered, since it may earn a reward.
        step = await _answer(episode, env, turn, parsed, is_last, config)
        episode.turns[-1] = Turn(len(turn.ids), step.reward)
        if is_out_of_tokens:
            return Ending.TRUNCATED
        if step.done:
            return Ending.DONE
        if is_last:
            return Ending.OUT_OF_TURNS

        replies = [config.observations.capped(reply) for reply in step.observations]
        observation = config.observations.ids(replies, turn.ids[-1], prompt.example.template_kwargs)
        if len(observation) >= client.room:  # The model would have no tokens left for its next turn.
            return Ending.TRUNCATED
        episode.messages += replies
        sequence.add_observation(observation)


def _parse(turn: Completion, context: Prompt, env: ThreadedEnv, config: EpisodeConfig) -> ParsedTurn:
    """Read a turn as a message, with any tool calls set apart."""
    if env.tools and config.parser:
        schemas = (context.example.template_kwargs or {})["tools"]
        return config.parser.parse(context.ids, turn.ids, turn.text, schemas)
    return ParsedTurn(as_message(config.tokenizer, context, turn))


def _record_turn(episode: Episode, turn: Completion, message: Message) -> None:
    """Add a turn to the episode's text, tokens and messages."""
    episode.text = f"{episode.text}\n\n{turn.text}" if episode.turns else turn.text
    episode.sequences[-1].add_turn(turn)
    episode.messages.append(message)
    episode.turns.append(Turn(len(turn.ids)))


async def _answer(
    episode: Episode,
    env: ThreadedEnv,
    turn: Completion,
    parsed: ParsedTurn,
    is_last: bool,
    config: EpisodeConfig,
) -> Step:
    """Respond to one turn of the model: run its tool calls, or else give its text to the environment.

    A turn that was cut off calls no tool. If it is complete, makes no call, and no environment takes its text, it is
    the final answer and ends the episode.
    """
    if parsed.error and not turn.truncated:
        episode.tool_use.calls += 1
        # The call could not be parsed, so the name of its tool is not known.
        reply = _error_reply(episode, name="unknown", cause=parsed.error)
        return Step([reply], reward=0.0, done=False)

    calls = [] if turn.truncated else parsed.message.get("tool_calls", [])
    if calls:
        episode.tool_use.calls += len(calls)
        # The last turn's calls may still change an environment's reward. A plain tool's reply would go unread.
        if is_last and not env.exists:
            return Step([], reward=0.0, done=False)
        replies = [await _call_tool(episode, env, config, **call["function"]) for call in calls]
        return env.step_from_replies(replies)

    if env.takes_text:
        return await env.step(turn.text)
    if turn.truncated:
        return Step([{"role": "user", "content": _CUT_OFF}], reward=0.0, done=False)
    return Step([], reward=0.0, done=True)


async def _call_tool(
    episode: Episode, env: ThreadedEnv, config: EpisodeConfig, name: str, arguments: dict[str, Any]
) -> Message:
    """Call a tool, and return its reply. An error is a reply too, but a hang or a lost server fails the episode."""
    if name not in env.tools:
        # A template may write the name as a role, so the model's own text must not stand there.
        shown_name = name if re.fullmatch(r"[\w.-]{1,64}", name) else "unknown"
        cause = f"There is no tool {excerpt(name)}. The tools are {', '.join(env.tools)}."
        return _error_reply(episode, shown_name, cause)
    try:
        reply = await env.call_tool(name, arguments, config.observations.sees_images)
    except CallFailed as failure:
        error = failure.error
        if isinstance(error, CallTimeout):
            raise CallTimeout(f"{name} gave {error}") from None
        if isinstance(error, ServerLost):
            raise
        episode.tool_use.errors.append((name, f"{type(error).__name__}: {str(error)[:_LONGEST_CAUSE]}"))
        return _error_reply(episode, name, str(error) or type(error).__name__)
    episode.tool_use.answered.add(name)
    return {"role": "tool", "name": name, **reply}


def _error_reply(episode: Episode, name: str, cause: str) -> Message:
    """Count a call that went wrong, and return its reply in the form that TRL gives it."""
    episode.tool_use.mistakes += 1
    return {"role": "tool", "name": name, "content": str({"error": cause})}
