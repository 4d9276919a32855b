"""The records that flow through a run.

A row of data is an `Example`, and with its token ids a `Prompt`. Every way of making experience turns a prompt into a
`Group` of `Episode`s, and an episode holds the `Sequence`s of tokens that the model saw and wrote. A single reply is an
episode of one turn and one sequence. The learner lays groups out as a `Batch`, which is in `algorithms/batch.py`.
"""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import compress
from typing import Any, NamedTuple

from reroll.images.image import Image
from reroll.images.tokens import has_images, image_tokens

Message = dict[str, Any]
Text = str | list[Message]  # plain text, or a chat


@dataclass(slots=True)
class Example:
    """One row of a data file, whatever its layout."""

    prompt: Text
    columns: dict[str, Any]  # the row as it was read
    where: str  # its file and line, for messages
    completion: Text | None = None  # in a preference pair, the chosen one
    rejected: Text | None = None
    answer: Any = None  # the gold answer, as the file gives it
    template_kwargs: dict[str, Any] | None = None  # the row's own, such as its tools
    plain_prompt: str | None = None  # the prompt as it was read, if that was text. Episodes make it a chat.
    # These are all the images of the prompt and the completion. A plain prompt has a mark for each.
    images: tuple[Image, ...] = ()


@dataclass(frozen=True, slots=True)
class Prompt:
    example: Example
    ids: list[int]
    # The names of its task, and of its source among that task's. Either is "" where there is only one.
    task: str = field(default="", kw_only=True)
    source: str = field(default="", kw_only=True)


@dataclass(frozen=True, slots=True)
class Completion:
    """One turn, as a sampler drew it. Training uses `ids` as they are, and never tokenises `text`."""

    ids: list[int]
    text: str
    truncated: bool
    sampler_logp: list[float] = field(default_factory=list)

    def state_dict(self) -> dict[str, Any]:
        return {
            "ids": self.ids,
            "text": self.text,
            "truncated": self.truncated,
            "sampler_logp": self.sampler_logp,
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Completion":
        return cls(state["ids"], state["text"], state["truncated"], state["sampler_logp"])


@dataclass(eq=False)
class Sequence:
    """What the model saw and wrote in one context.

    `completion_ids` are all the tokens after the prompt, observations included. `loss_mask` and `sampler_logp` have
    one value for each of them. The mask is true where the model wrote the token.
    """

    prompt_ids: list[int]
    completion_ids: list[int] = field(default_factory=list)
    loss_mask: list[bool] = field(default_factory=list)
    sampler_logp: list[float] = field(default_factory=list)  # empty where no sampler drew the tokens
    temperature: float = 1.0
    drawn_by: str | None = None  # names the weights that drew it, where a `Policy` knows them

    @property
    def tokens(self) -> list[int]:
        return self.prompt_ids + self.completion_ids

    @property
    def images(self) -> list[Image]:
        """The images that the model saw, in order. Their placeholders among the tokens carry them."""
        return [token.image for token in image_tokens(self.tokens)]

    @property
    def trained_logp(self) -> list[float]:
        """The sampler's log-probs of the tokens that are trained."""
        return list(compress(self.sampler_logp, self.loss_mask))

    def add_turn(self, turn: Completion) -> None:
        """Append a reply that the model wrote. Its tokens are trained on."""
        self.completion_ids += turn.ids
        self.loss_mask += [True] * len(turn.ids)
        self.sampler_logp += turn.sampler_logp

    def add_observation(self, ids: list[int]) -> None:
        """Append tokens from a tool or an environment. They are not trained on, and get placeholder log-probs."""
        self.completion_ids += ids
        self.loss_mask += [False] * len(ids)
        self.sampler_logp += [0.0] * len(ids)


class Turn(NamedTuple):
    """How many tokens the model wrote in one turn, and what the environment's step gave for them."""

    length: int
    reward: float = 0.0


class Ending(StrEnum):
    """How an episode ended."""

    DONE = "done"
    TRUNCATED = "truncated"  # It ran out of tokens.
    OUT_OF_TURNS = "out of turns"
    FAILED = "failed"  # A tool or the environment broke, so it is neither scored nor learned from.


@dataclass
class ToolUse:
    """An episode's calls to its tools."""

    calls: int = 0
    mistakes: int = 0  # calls that got an error as their reply
    answered: set[str] = field(default_factory=set)  # the tools that gave a reply
    errors: list[tuple[str, str]] = field(default_factory=list)  # each tool that raised, with its exception

    @property
    def last_error(self) -> str | None:
        """The last exception that a tool raised, as a sentence."""
        if not self.errors:
            return None
        tool, error = self.errors[-1]
        return f"{tool} raised {error}"


@dataclass(frozen=True)
class Dialogue:
    """An episode as a person or a judge reads it."""

    prompt: Text
    messages: list[Message]  # after the prompt


@dataclass(eq=False)
class Episode:
    """One attempt at a problem. A failed episode has no sequence."""

    prompt: Text  # its own, since an environment may add to the row's
    sequences: list[Sequence] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # after the prompt
    text: str = ""  # all that the model wrote
    turns: list[Turn] = field(default_factory=list)
    ending: Ending = Ending.DONE
    failure: str | None = None  # why it failed
    tool_use: ToolUse = field(default_factory=ToolUse)
    own_reward: float | None = None  # what its environment or its agent gave
    # The tokens that count against `max_new_tokens`, if not all do. For an agent, those of its longest reply.
    limited_length: int | None = None
    # Where an agent used several contexts, `prompt` and `messages` are only the last. This holds them all, in order.
    all_contexts: Dialogue | None = None

    reward: float | None = None  # None if it could not be scored
    reward_parts: dict[str, float | None] = field(default_factory=dict)  # each reward, before weighting
    is_correct: bool | None = None  # None if no reward says what is correct
    extras: dict[str, Any] = field(default_factory=dict)  # what reward functions asked to have logged

    @property
    def has_failed(self) -> bool:
        return self.ending is Ending.FAILED

    @property
    def truncated(self) -> bool:
        return self.ending is Ending.TRUNCATED

    @property
    def dialogue(self) -> Dialogue:
        """The whole episode, from its first prompt on."""
        return self.all_contexts or Dialogue(self.prompt, self.messages)

    @property
    def reply(self) -> Text:
        """The episode as a reward reads it: text after a plain prompt, and messages after a chat."""
        return self.text if isinstance(self.prompt, str) else self.messages

    @property
    def completion_ids(self) -> list[int]:
        """The tokens after the prompt, in the episode's last context."""
        return self.sequences[-1].completion_ids if self.sequences else []

    @completion_ids.setter
    def completion_ids(self, ids: list[int]) -> None:
        """Put other tokens in place of those that were drawn. All of them are then trained."""
        last = self.sequences[-1]
        self.sequences[-1] = Sequence(
            prompt_ids=last.prompt_ids,
            completion_ids=list(ids),
            loss_mask=[True] * len(ids),
            sampler_logp=[],  # No sampler drew these tokens.
            temperature=last.temperature,
        )

    @property
    def loss_mask(self) -> list[bool]:
        """Which of `completion_ids` are trained."""
        return self.sequences[-1].loss_mask if self.sequences else []

    @loss_mask.setter
    def loss_mask(self, mask: list[bool]) -> None:
        self.sequences[-1].loss_mask = [bool(is_trained) for is_trained in mask]


@dataclass(frozen=True)
class Group:
    """The episodes of one problem. Each one's advantage comes from comparing it with the others."""

    prompt: Prompt
    episodes: list[Episode]
    is_interactive: bool = False  # whether they had tools or an environment
    logged: dict[str, float] = field(default_factory=dict)  # figures of the whole call that drew the group

    @property
    def rewards(self) -> list[float | None]:
        return [episode.reward for episode in self.episodes]

    @property
    def task(self) -> str:
        return self.prompt.task


@dataclass(frozen=True, slots=True)
class TokenGroup:
    """What a model is run on: completions that share a prompt, as token ids. The prompt is run once for all."""

    prompt: list[int]
    completions: list[list[int]]
    # Which completion tokens are trained, where not all are: a chat's later user turns are context only.
    loss_mask: list[list[bool]] | None = None

    @property
    def lengths(self) -> list[int]:
        """The number of trained tokens in each completion."""
        if self.loss_mask is None:
            return [len(ids) for ids in self.completions]
        return [sum(mask) for mask in self.loss_mask]

    @property
    def has_images(self) -> bool:
        return any(map(has_images, (self.prompt, *self.completions)))

    def mask_of(self, index: int) -> list[bool]:
        """Return which tokens of the completion at `index` are trained. Without a mask, all are."""
        return self.loss_mask[index] if self.loss_mask else [True] * len(self.completions[index])


@dataclass(frozen=True)
class Position:
    """How far training has come through the data: the rounds of sampling, and the prompts drawn from each task."""

    rounds: int = 0
    prompts_by_task: dict[str, int] = field(default_factory=dict)

    @property
    def prompts(self) -> int:
        return sum(self.prompts_by_task.values())

    def of_task(self, task: str) -> int:
        """Return how many of one task's prompts have been drawn."""
        return self.prompts_by_task.get(task, 0)

    def past(self, tasks: list[str]) -> "Position":
        """Return a copy that counts one more drawn prompt for each task name in `tasks`. The rounds stay the same."""
        counts = Counter(self.prompts_by_task) + Counter(tasks)
        return Position(self.rounds, dict(counts))

    def state_dict(self) -> dict[str, Any]:
        return {"rounds": self.rounds, "prompts": self.prompts, "prompts_by_task": self.prompts_by_task}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Position":
        return cls(state["rounds"], state["prompts_by_task"])
