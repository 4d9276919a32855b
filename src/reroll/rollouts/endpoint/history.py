"""The turns that one episode was served, as a tree, and the sequences of tokens that they are trained in.

A request goes on from an earlier turn if it repeats that turn's request, then the turn itself, and then adds messages.
Its context is then that turn's very tokens, and those of the new messages. Any other request begins afresh.
"""

from dataclasses import dataclass, field
from typing import Any

from reroll.conversation.reasoning import without_reasoning
from reroll.records import Dialogue, Message, Sequence
from reroll.rollouts.endpoint.calls import ChatRequest, Choice

_NEW_CONTEXT = {"role": "context", "content": "(a new one begins)"}


@dataclass(eq=False)
class ServedTurn:
    """One reply of the model, with the request that it answered."""

    request: ChatRequest
    context: list[int]  # the prompt's tokens
    choice: Choice
    parent: "ServedTurn | None"  # the turn whose tokens the context begins with
    is_continued: bool = False  # whether a later request has built on it
    normalised: list[Any] = field(init=False)  # the conversation, in a form that can be compared

    def __post_init__(self) -> None:
        self.normalised = _normalised(self.conversation)

    @property
    def conversation(self) -> list[Message]:
        return [*self.request.messages, self.choice.message]

    @property
    def tokens(self) -> list[int]:
        return self.context + self.choice.completion.ids


def _normalised(messages: list[Message]) -> list[Any]:
    """Reduce messages to what clients send back unchanged, so that two conversations can be compared.

    Clients drop the model's reasoning, trim its words, give its calls other ids, and spell their arguments anew.
    """
    normalised = []
    for message in messages:
        content = message["content"]
        if message["role"] == "assistant":
            content = without_reasoning(content).strip()
        functions = [call["function"] for call in message.get("tool_calls", [])]
        normalised.append((message["role"], content, message.get("images"), functions))
    return normalised


def turn_before(request: ChatRequest, turns: list[ServedTurn]) -> ServedTurn | None:
    """Find the earlier reply of the model that a request continues, or return None if it starts a new context.

    A request continues one of `turns` if its messages, up to the last one from the assistant, repeat that turn's
    conversation under the same template arguments. Among equal turns, one that is not yet continued is preferred.
    """
    roles = [message["role"] for message in request.messages]
    # A last message from the assistant is a prefill: the model is to finish it, and not to answer it.
    ends_with_a_prefill = roles[-1] == "assistant"
    if "assistant" not in roles or ends_with_a_prefill:
        return None
    last_turn = max(index for index, role in enumerate(roles) if role == "assistant")
    normalised = _normalised(request.messages[: last_turn + 1])

    matches = [
        turn
        for turn in turns
        if turn.normalised == normalised and turn.request.template_kwargs == request.template_kwargs
    ]
    return min(matches, key=lambda turn: turn.is_continued, default=None)


def as_chains(turns: list[ServedTurn]) -> list[list[ServedTurn]]:
    """Split the model's turns, which form a tree through `parent`, into chains that each run from parent to child.

    Every turn is in exactly one chain, so that it is trained once. `turns` are in the order in which they were served.
    The last chain holds the last turn, with all its ancestors.
    """
    unplaced = dict.fromkeys(turns)
    chains = []
    while unplaced:
        # Walk up from the newest turn that is left, until the root or a turn that another chain has.
        chain = []
        turn: ServedTurn | None = next(reversed(unplaced))
        while turn is not None and turn in unplaced:
            del unplaced[turn]
            chain.append(turn)
            turn = turn.parent
        chains.append(chain[::-1])
    return chains[::-1]


def as_sequence(chain: list[ServedTurn], temperature: float) -> Sequence:
    """Join consecutive turns of one context into a training sequence. The tokens between the replies get no loss."""
    sequence = Sequence(chain[0].context, temperature=temperature)
    for turn in chain:
        sequence.add_observation(turn.context[len(sequence.tokens) :])
        sequence.add_turn(turn.choice.completion)
    return sequence


def as_dialogue(chains: list[list[ServedTurn]], turns: list[ServedTurn]) -> Dialogue:
    """Lay the conversations of all the chains end to end for a reader, with a message that marks each new one.

    `turns` are in the order in which they were served, and the chain that began first comes first.
    """
    first_chain, *later_chains = sorted(chains, key=lambda chain: turns.index(chain[0]))
    prompt = first_chain[0].request.messages
    messages = first_chain[-1].conversation[len(prompt) :]
    for chain in later_chains:
        messages += [_NEW_CONTEXT, *chain[-1].conversation]
    return Dialogue(prompt, messages)
