"""The tokens between two turns of the model: an observation, inside the chat template's own separators.

They are read off a made-up chat. Rendering the real one would strip earlier reasoning, and spell the model's own
tokens anew.
"""

from collections.abc import Sequence
from contextlib import suppress

from reroll.conversation.encoder import Encoder
from reroll.conversation.probes import MARKER, USER, call_id, calling_turn
from reroll.conversation.quoting import Quoting, encode_as_text, special_tokens
from reroll.conversation.template import Kwargs
from reroll.errors import BadRow
from reroll.images.marks import content_of, images_in, texts_of
from reroll.records import Message

MOST_CHARACTERS_A_TOKEN = 64  # A text with more is too long, and need not be encoded to find that out.
_CUT = " [cut]"


def end_of_call(encoder: Encoder) -> set[int]:
    """Return the extra stop token that ends a turn with a tool call, as a set that is empty if none is needed.

    Some templates end such a turn with a token of its own. It is found by rendering a made-up call that holds `MARKER`,
    and looking at what follows.
    """
    try:
        text = encoder.template.render([USER, calling_turn(["f"])])
    except BadRow:
        return set()
    after_the_call = text.rpartition(MARKER)[2].rstrip()
    ids = encoder.tokenizer.encode(after_the_call, add_special_tokens=False)
    if ids and encoder.stop_ids.isdisjoint(ids) and ids[-1] in special_tokens(encoder.tokenizer):
        return {ids[-1]}
    return set()


class Observations:
    """Tokenises what tools and environments say between two turns of the model, with the template's separators."""

    def __init__(self, encoder: Encoder, max_tokens: int) -> None:
        self._encoder = encoder
        self._tokenizer = encoder.tokenizer
        self._max_tokens = max_tokens
        self.sees_images = encoder.images.sees_images
        self._special_ids = special_tokens(self._tokenizer).keys()
        self._quoting = Quoting(self._tokenizer)

    def capped(self, message: Message) -> Message:
        """Return the message with its text cut to the most tokens that an observation may have."""
        if "images" not in message:
            return message | {"content": self._capped_text(message["content"])}
        text = "".join(texts_of(message))
        capped_text = self._capped_text(text)
        # Images do not count towards the limit. Where the text is cut, they all go before it.
        return message if capped_text == text else message | content_of([*message["images"], capped_text])

    def _capped_text(self, text: str) -> str:
        text = text.encode(errors="replace").decode()  # A tokenizer refuses lone surrogates.
        beginning = text[: self._max_tokens * MOST_CHARACTERS_A_TOKEN]
        ids = encode_as_text(self._tokenizer, beginning)
        if len(ids) > self._max_tokens or len(beginning) < len(text):
            room = max(0, self._max_tokens - len(encode_as_text(self._tokenizer, _CUT)))
            kept = self._tokenizer.decode(ids[:room], clean_up_tokenization_spaces=False)
            text = kept.rstrip("\ufffd") + _CUT
        return text

    def ids(self, messages: Sequence[Message], last_token: int, kwargs: Kwargs = None) -> list[int]:
        """Return the tokens that go between two turns of the model: `messages`, as the chat template writes them.

        `last_token` is the last one that the model wrote. If it is no stop token, as when a stop text cut the turn
        short, the tokens that close a turn come first.
        """
        # A special token that a message spells out is hidden from the template, and then encoded as plain text.
        quoted = [message | {"content": self._quoting.hidden_content(message)} for message in messages]
        text, follows_a_call = self._text_after_the_turn(quoted, kwargs)
        images = images_in(quoted)
        ids = self._quoting.encode(self._encoder.images.expanded(text, images))
        ids = self._encoder.images.with_images(ids, images)
        if follows_a_call:
            closing, following = self._split_after_a_call(ids)
        else:
            closing, following = self._split_after_text(ids)
        return following if last_token in self._encoder.stop_ids else closing + following

    def _text_after_the_turn(self, messages: list[Message], kwargs: Kwargs) -> tuple[str, bool]:
        """Render `messages` after a made-up assistant turn, and return the text that follows `MARKER` in that turn.

        Also returns whether the made-up turn is a tool call, which it is when the messages are tools' replies.
        """
        # The tools' descriptions are already in the prompt, and some templates would write them again.
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "tools"}
        if messages and messages[0]["role"] == "tool":
            # Some templates allow only one call in a turn. Others cannot write calls, and get the plain turn below.
            for write in (self._replies_together, self._replies_one_by_one):
                with suppress(BadRow):
                    return write(messages, kwargs), True
        return self._after_marker([{"role": "assistant", "content": MARKER}, *messages], kwargs), False

    def _replies_together(self, messages: list[Message], kwargs: Kwargs, is_last: bool = True) -> str:
        """Render tools' replies after one made-up turn that calls them, and return the text from its last call on.

        That turn has a call for each reply, since some templates name a reply after the call that has its id. With
        `is_last`, the text ends by opening the model's next turn.
        """
        names: list[str] = []
        replies = []
        for message in messages:
            if message["role"] == "tool":
                message = message | {"tool_call_id": call_id(len(names))}
                names.append(message.get("name", "f"))
            replies.append(message)
        turn = calling_turn(names)
        # Only the last call holds the marker, so no text follows the marker if the template leaves that call out.
        if len(names) > 1 and not self._after_marker([turn], kwargs, is_last=False):
            raise BadRow("the chat template writes only a turn's first call")
        return self._after_marker([turn, *replies], kwargs, is_last)

    def _replies_one_by_one(self, messages: list[Message], kwargs: Kwargs) -> str:
        """Render tools' replies for a template that allows only one call in a turn.

        Each reply is rendered after a made-up call of its own. Only the first keeps the text that ends the calling
        turn, so the result reads as several replies to one turn.
        """
        end_of_turn = self._after_marker([calling_turn(["f"])], kwargs, is_last=False)
        starts = [index for index, message in enumerate(messages) if message["role"] == "tool"]
        ends = [*starts[1:], len(messages)]
        text = ""
        for start, end in zip(starts, ends, strict=True):
            part = self._replies_together(messages[start:end], kwargs, is_last=end == len(messages))
            text += part.removeprefix(end_of_turn) if text else part
        return text

    def _after_marker(self, chat: list[Message], kwargs: Kwargs, is_last: bool = True) -> str:
        """Render a made-up chat, and return the text after `MARKER`. With `is_last`, it opens the model's next turn."""
        text = self._encoder.template.render([USER, *chat], kwargs, add_generation_prompt=is_last)
        return text.partition(MARKER)[2]

    def _split_after_a_call(self, ids: list[int]) -> tuple[list[int], list[int]]:
        """Split tokens that begin inside a made-up tool call into the stop token that ends it and all that follows.

        The tokens before that stop token belong to the made-up call, and are dropped.
        """
        for index, token in enumerate(ids):
            if token in self._encoder.stop_ids:
                return [token], ids[index + 1 :]
        raise BadRow("the chat template has no token that ends a tool call. Give the tokenizer an eos_token")

    def _split_after_text(self, ids: list[int]) -> tuple[list[int], list[int]]:
        """Split the tokens that follow an assistant's text into those that close its turn and all the rest.

        The closing part runs up to the first token that is not white space, if that is a special or a stop token.
        Otherwise the template has no closing token, and that part is empty.
        """
        visible = (index for index, token in enumerate(ids) if self._tokenizer.decode([token]).strip())
        first = next(visible, 0)
        if ids and (ids[first] in self._special_ids or ids[first] in self._encoder.stop_ids):
            return ids[: first + 1], ids[first + 1 :]
        return [], ids
