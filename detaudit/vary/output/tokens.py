"""Splits a text into numbers, words and signs, and finds where two texts differ."""

import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

# This matches a hash or a UUID.
_ID = r"(?<![^\W_])(?=[\da-f-]*[a-df])(?=[\da-f-]*\d)[\da-f][\da-f-]{6,}[\da-f](?![^\W_])"
_NUMBER = r"(?:(?<![\w.])[-+])?(?:\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|(?<![^\W_])(?:nan|inf)(?![^\W_]))"
_TOKEN = re.compile(rf"{_ID}|(?P<number>{_NUMBER})|[^\W\d_]+|\S")
# Torch prints these after a tensor's values. They tell how it was made, which is what the sides vary.
_TENSOR_TRAITS = re.compile(r", (?:grad_fn=<[\w:]+>|device='[\w:]+'|dtype=torch\.\w+|requires_grad=True)(?=[,)])")
# Texts of more tokens than this are not aligned, since aligning takes quadratic time.
_LONGEST_ALIGNED = 2000


class Token(NamedTuple):
    """A number, a hash, a word or a single sign."""

    text: str
    number: float | None = None

    @property
    def is_sign(self) -> bool:
        return self.number is None and not self.text.isalnum() and len(self.text) == 1

    @property
    def is_whole(self) -> bool:
        return self.number is not None and self.text.lstrip("+-").isdigit()

    @property
    def is_fraction(self) -> bool:
        return self.number is not None and not self.is_whole

    @property
    def meaning(self) -> str:
        """The token in a normal form, which is the same for `1e-6` and `1e-06`, and for `True` and `true`."""
        # A float cannot hold an integer this long.
        if self.is_whole and len(self.text) > 15:
            return self.text
        return self.text.lower() if self.number is None else repr(self.number)

    def shows(self, value: float) -> bool:
        """Return whether the value could have been printed as this number."""
        assert self.number is not None
        digits, _, exponent = self.text.lower().partition("e")
        last_place = float(f"1e{int(exponent or 0) - len(digits.partition('.')[2])}")
        return abs(value - self.number) <= last_place / 2 + abs(value) * 2.0**-22


class TextChange(NamedTuple):
    """The tokens of one text that stand in place of some of the other's. One of the two may be empty."""

    first: range
    second: range


def tokens_of(text: str) -> list[Token]:
    tokens = []
    for match in _TOKEN.finditer(_TENSOR_TRAITS.sub("", text)):
        number = float(match[0]) if match["number"] else None
        tokens.append(Token(match[0], number))
    return tokens


def shape_of(tokens: Sequence[Token]) -> tuple[str, ...]:
    """Return the words and signs, with an empty string for each number or hash."""
    return tuple(map(_shape_of_token, tokens))


def _shape_of_token(token: Token) -> str:
    is_value = token.number is not None or any(map(str.isdigit, token.text))
    return "" if is_value else token.text


def changes_between(first: Sequence[Token], second: Sequence[Token]) -> Iterator[TextChange]:
    for is_aligned, ours, theirs in _blocks(shape_of(first), shape_of(second)):
        if not is_aligned:
            yield TextChange(ours, theirs)
            continue
        for i, j in zip(ours, theirs, strict=True):
            if not _are_equal(first[i], second[j]):
                yield TextChange(range(i, i + 1), range(j, j + 1))


def places_of(tokens: range) -> Iterable[int]:
    """Return the places of a change. One with no tokens on this side has the place of the token that follows."""
    return tokens or [tokens.start]


def _are_equal(first: Token, second: Token) -> bool:
    return first.text == second.text or (first.number is not None and first.meaning == second.meaning)


def _blocks(first: Sequence[str], second: Sequence[str]) -> Iterator[tuple[bool, range, range]]:
    """Split two shapes into matching stretches. Yield whether each can be compared token by token, and its ranges."""
    is_long = max(len(first), len(second)) > _LONGEST_ALIGNED
    if first == second or is_long:
        yield len(first) == len(second), range(len(first)), range(len(second))
        return
    matcher = SequenceMatcher(None, first, second, autojunk=False)
    for kind, first_start, first_stop, second_start, second_stop in matcher.get_opcodes():
        yield kind == "equal", range(first_start, first_stop), range(second_start, second_stop)
