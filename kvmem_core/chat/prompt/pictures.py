"""A request's images, on their way from its messages to its tokens.

In a message's text, an image is a mark that no caller can type. After the template has run, the
mark becomes the text that the model's family puts around an image, and then the image's ids.
"""

import math
import re
import secrets
from collections.abc import Hashable

import numpy as np

from kvmem_core import images
from kvmem_core.chat.prompt.encoder import Encoder, Tokens, TooManyTokensError
from kvmem_core.chat.prompt.messages import ATTACHMENTS, as_text, note, question_index
from kvmem_core.chat.template.jinja import Template
from kvmem_core.chat.values import Json, describe
from kvmem_core.errors import InvalidRequestError
from kvmem_core.prompt import Placeholder
from kvmem_core.vision.sight import Picture, Sight

_MARK = "image" + secrets.token_hex(12)
_MARKS = re.compile(f"({_MARK}[0-9]+_)")
_SHOWING_ROLES = ("user", "tool")
_SCALES = {"low": 1 / 4, "high": 4, "original": 4}  # of `image_tokens`, by `detail`


class Pictures:
    """Once `read` has returned, it is safe from any thread. Without images it changes nothing."""

    def __init__(self, sight: Sight | None, template: Template, encoder: Encoder) -> None:
        self._sight = sight
        self._template = template
        self._encoder = encoder
        self._texts: dict[Hashable, str] = {}  # each attachment's mark, or else its note
        self._pictures: dict[str, Picture] = {}  # by mark
        self._tokens = 0

    @property
    def count(self) -> int:
        """How many images the model is shown."""
        return len(self._pictures)

    def read(
        self, messages: list[Json], image_tokens: int, asks: bool, limit: float = math.inf
    ) -> list[Json]:
        """Identify the images in clean messages, and return the messages as they are stored.

        If the request `asks`, what the model cannot see is refused in the question, since the
        answer would be a guess. Elsewhere it becomes a note: clients send it again at every turn,
        so a refusal would end the conversation for good.
        """
        question = question_index(messages) if asks else None
        kept = list(messages)
        for index, message in enumerate(messages):
            if isinstance(message["content"], str):
                continue
            blocks = list(message["content"])
            for at, block in enumerate(blocks):
                try:
                    blocks[at] = self._read(block, message["role"], image_tokens)
                except InvalidRequestError as error:
                    if index == question:
                        where = f"messages[{index}].content[{at}]"
                        raise InvalidRequestError(f"{where} {error}") from None
                    self._texts.setdefault(_key(block), note(block["type"], str(error)))
                if self._tokens > limit:
                    raise TooManyTokensError
            shown = self._sees and message["role"] in _SHOWING_ROLES
            kept[index] = message | {"content": blocks} if shown else as_text([message])[0]
        return kept

    def marked(self, messages: list[Json]) -> list[Json]:
        """Return messages from `read` with one string each."""
        if not self._texts:
            return messages
        return [message | {"content": self.text_of(message["content"])} for message in messages]

    def text_of(self, content: str | list[Json]) -> str:
        if isinstance(content, str):
            return content
        return "".join(b["text"] if b["type"] == "text" else self._texts[_key(b)] for b in content)

    def render(self, turns: list[Json], tools: list[Json], generate: bool, variables: Json) -> str:
        """Run the template. It gets a user's images as blocks, since it may space them its way."""
        if not self.count or not self._template.writes_images(self._seeing.family.marker):
            return self._template.render(turns, tools, generate=generate, variables=variables)
        turns = [_with_blocks(turn) if turn["role"] == "user" else turn for turn in turns]
        text = self._template.render(turns, tools, generate=generate, variables=variables)
        return text.replace(self._seeing.family.marker + _MARK, _MARK)

    def expanded(self, text: str) -> str:
        """Replace each mark by its image's text, which has one token for each tile."""
        if not self.count:
            return text
        return _MARKS.sub(lambda mark: self._pictures[mark[0]].layout.text, text)

    def extra_tokens(self, text: str) -> int:
        """Return how many more tokens a marked text has than its expanded form."""
        return sum(len(ids) - 1 for ids in self._tiles(text))

    def encode(self, text: str, limit: float = math.inf) -> Tokens:
        tokens = self._encoder.encode(self.expanded(text), limit)
        if not (tiles := self._tiles(text)):
            return tokens
        token = self._seeing.family.token
        places = np.flatnonzero(tokens == self._encoder.encode(token)[-1])
        if len(places) != len(tiles):
            raise InvalidRequestError(f"this model cannot take the text {token} beside an image")
        first, *others = np.split(tokens, places)
        pieces = [first]
        for ids, following in zip(tiles, others, strict=True):
            pieces += [ids, following[1:]]
        return np.concatenate(pieces)

    def placeholders(self, tokens: Tokens) -> tuple[Placeholder, ...]:
        """Describe the tiles among encoded tokens. Each one's source is its picture and number."""
        if not self.count:
            return ()
        family = self._seeing.family
        sources = {
            ids.tobytes(): (picture, number)
            for picture in self._pictures.values()
            for number, ids in enumerate(picture.layout.ids)
        }
        edges = np.flatnonzero(np.diff(tokens < 0, prepend=False, append=False))
        found = []
        for start, end in edges.reshape(-1, 2).tolist():
            picture, number = source = sources[tokens[start:end].tobytes()]
            grid = picture.layout.grids[number]
            positions = family.positions(grid)
            found.append(
                Placeholder(start, end, family.input_id, positions, grid, source, family.both_ways)
            )
        return tuple(found)

    @property
    def _sees(self) -> bool:
        return bool(self._sight and not self._sight.obstacle)

    @property
    def _seeing(self) -> Sight:
        assert self._sight
        return self._sight

    def _tiles(self, text: str) -> list[Tokens]:
        marks = _MARKS.findall(text) if self.count else ()
        return [ids for mark in marks for ids in self._pictures[mark].layout.ids]

    def _read(self, block: Json, role: str, image_tokens: int) -> Json:
        """Return a block as it is stored. An image is then in it, wherever it came from."""
        if block["type"] == "text":
            return block
        kind = f"is a block of type {describe(block['type'])}"
        if not self._sees:
            obstacle = self._sight.obstacle if self._sight else "only text is supported"
            raise InvalidRequestError(f"{kind}; {obstacle}")
        if ATTACHMENTS[block["type"]] != "picture" or role not in _SHOWING_ROLES:
            raise InvalidRequestError(f"{kind}; only text and images are supported")
        if "image_url" not in block:
            raise InvalidRequestError(f"{kind} that holds no image; file ids are not supported")
        image = block["image_url"]
        if not images.is_data_url(image["url"]):
            data = images.fetch(image["url"], self._seeing.sources)
            image = image | {"url": images.data_url(data)}
        max_tokens = math.ceil(image_tokens * _SCALES.get(image.get("detail"), 1))
        picture = self._seeing.read(image["url"], max_tokens)
        block = {"type": "image_url", "image_url": image}
        mark = self._texts[_key(block)] = f"{_MARK}{self.count}_"
        self._pictures[mark] = picture
        self._tokens += picture.layout.tokens
        return block


def _key(block: Json) -> Hashable:
    return block["type"], *block.get("image_url", {}).values()


def _with_blocks(turn: Json) -> Json:
    if _MARK not in turn["content"]:
        return turn
    blocks: list[Json] = []
    for part in filter(None, _MARKS.split(turn["content"])):
        if part.startswith(_MARK):
            blocks.append({"type": "image"})
        blocks.append({"type": "text", "text": part})
    return turn | {"content": blocks}
