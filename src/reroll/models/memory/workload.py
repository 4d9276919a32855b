"""What a command will ask of a model, as far as that decides its memory."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Workload:
    """The sizes of the batches that a command will put through a model."""

    lengths: list[tuple[int, int]]  # of each prompt, and of the longest completion to it
    prompts: int  # in a batch
    group_size: int
    samples: bool  # whether this model draws completions itself
    batches: int = 1  # in the whole run
    head: bool = True  # whether the model has a language model's head, and not a classifier's
    reward_model_weights: int = 0
    longest_text: int | None = None  # where the completions are given, and `lengths` has their means

    @property
    def generates(self) -> bool:
        """Whether the completions are generated, by this model or by a server, and not given by the data."""
        return self.longest_text is None

    @property
    def longest(self) -> int:
        """The most tokens in one sequence, with its prompt."""
        return self.longest_text or max(prompt + completion for prompt, completion in self.lengths)

    def cut_to(self, tokens: int) -> "Workload":
        """Return this workload with a limit of `tokens`: on each generated completion, or else on each whole text."""
        if self.generates:
            lengths = [(prompt, min(completion, tokens)) for prompt, completion in self.lengths]
            return replace(self, lengths=lengths)
        lengths = []
        for prompt, completion in self.lengths:
            # A text keeps at least one token of its completion.
            cut_prompt = min(prompt, tokens - 1)
            cut_completion = max(1, min(completion, tokens - prompt))
            lengths.append((cut_prompt, cut_completion))
        return replace(self, lengths=lengths, longest_text=tokens)


@dataclass(frozen=True)
class Training:
    """The choices about training that affect its memory."""

    lora_rank: int = 0
    reference: bool = False  # whether a copy of the starting weights is kept
    shards: int = 1
    lora_targets: tuple[str, ...] = ()
    optimizer: str = "adamw"
