"""A language model on a server as a reward. It grades each completion by a rubric, from 0 to 1."""

from collections.abc import Sequence

from reroll.records import Example
from reroll.rewards.base import JudgeConfig, Reward, RewardBatch
from reroll.rewards.judge.rubrics import grading_question, parse_grade, read_rubric
from reroll.rewards.judge.server import JudgeServer
from reroll.transcripts import readable, transcript


class JudgeReward(Reward):
    name = "judge"

    def __init__(self, url: str, config: JudgeConfig) -> None:
        self._rubric = read_rubric(config.rubric)
        self._server = JudgeServer(url, config)

    def check(self, examples: Sequence[Example]) -> None:
        self.note_unseen_images(examples)

    def load(self) -> None:
        self._server.connect()

    def score(self, batch: RewardBatch) -> list[float | None]:
        """Ask the judge to grade each completion. A question that fails, or a reply without a grade, gives None."""
        questions = [
            grading_question(self._rubric, transcript(example.prompt), readable(completion))
            for example, completion in zip(batch.examples, batch.completions, strict=True)
        ]
        replies = self._server.ask(questions)
        return [None if reply is None else parse_grade(reply) for reply in replies]

    def close(self) -> None:
        self._server.close()
