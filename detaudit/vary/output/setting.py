"""Recognises the varied setting where a side prints or writes it."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from detaudit.trace.sides import Variant
from detaudit.vary.output.tokens import TextChange, Token, tokens_of

_SWITCHED = frozenset({"true", "false", "none", "null"})
_OPTION = re.compile(r"--?[^\W\d]")
# A setting's name is looked for among this many tokens before a value.
_REACH = 8
_SHORTEST_STEM = 3


class VariedSetting:
    """Knows the names and values of what was varied, and tells whether they explain a change in a text.

    A metric may equal the setting by chance. So a bare number also needs the setting's name, or its other value.
    """

    def __init__(self, variant: Variant, command: Sequence[str], files: Sequence[str]) -> None:
        """`command` is the first side's command, and `files` are the programs' source files."""
        options, values = _options_and_values(variant, command)
        self._names = {token.meaning for token in _tokens_of_all(options) if not token.is_sign}
        # A text may show the setting as a single number, or as a phrase of one or more other tokens.
        self._numbers: set[str] = set()
        self._phrases: set[tuple[str, ...]] = set()
        bare_options = [option.lstrip("-") for option in options]
        for word in (*values, *map(os.path.basename, values), *options, *bare_options):
            tokens = tokens_of(word)
            if _is_one_number(tokens):
                self._numbers.add(tokens[0].meaning)
            elif tokens:
                self._phrases.add(tuple(_meanings(tokens)))
        # The program's lines that mention an option hold its default, or what a switch chooses between.
        self._lines = [set(_meanings(tokens_of(line))) for line in _lines_with(options, files)]
        given = list(command)
        if variant.key == "env":
            given += [os.environ.get(option, "") for option in options]
        # The first side's value of the setting is among these.
        self._first_values = set(_meanings(_tokens_of_all(given))).union(*self._lines)

    def explains(self, change: TextChange, first: Sequence[Token], second: Sequence[Token]) -> bool:
        """Return whether the change only shows the varied setting. `second` is the variant's text."""
        replaced = [first[index].meaning for index in change.first if not first[index].is_sign]
        places = [index for index in change.second if not second[index].is_sign]
        covered = self._covered(second)
        # The variant's text only lacks something, as where `train_old.py` has become `train.py`.
        if not places:
            around = {change.second.start - 1, change.second.stop}
            return around <= covered or not covered.isdisjoint(change.second)
        return all(index in covered or self._is_value(index, second, replaced) for index in places)

    def chooses_between(self, first: Token, second: Token) -> bool:
        """Return whether a source line has both numbers and the option, as `0.1 if "--fast" in argv else 0.2` does."""
        return any({first.meaning, second.meaning} <= line for line in self._lines)

    def _covered(self, tokens: Sequence[Token]) -> set[int]:
        """Return the indexes of the tokens that spell out one of the setting's names or values."""
        meanings = _meanings(tokens)
        covered: set[int] = set()
        for phrase in self._phrases:
            for start, meaning in enumerate(meanings):
                if meaning == phrase[0] and tuple(meanings[start : start + len(phrase)]) == phrase:
                    covered.update(range(start, start + len(phrase)))
        return covered

    def _is_value(self, index: int, tokens: Sequence[Token], replaced: list[str]) -> bool:
        meaning = tokens[index].meaning
        if meaning in _SWITCHED:
            return self._is_named(index, tokens)
        has_first_value = bool(replaced) and set(replaced) <= self._first_values
        return meaning in self._numbers and (has_first_value or self._is_named(index, tokens))

    def _is_named(self, index: int, tokens: Sequence[Token]) -> bool:
        """Return whether a word of the setting's name is right after this token, or before it with no value between."""
        words = [token.meaning for token in tokens[index + 1 : index + 2]]
        for token in reversed(tokens[max(0, index - _REACH) : index]):
            if token.number is not None or token.meaning in _SWITCHED:
                break
            words.append(token.meaning)
        return any(_share_a_stem(word, name) for word, name in itertools.product(words, self._names))


def _options_and_values(variant: Variant, command: Sequence[str]) -> tuple[list[str], list[str]]:
    if variant.key == "env":
        return list(variant.value), list(variant.value.values())
    if variant.key == "python":
        return [], [variant.value, str(Path(variant.value).parent.parent)]
    options = []
    values = []
    for word in variant.value:
        name, equals, value = word.partition("=")
        if equals or _OPTION.match(word):
            options.append(name)
        else:
            value = word
        if value and (variant.key == "args" or word not in command):
            values.append(value)
    if variant.key == "script":
        values += [os.path.basename(word) for word in variant.value[:1]]
    return options, values


def _lines_with(options: Sequence[str], files: Sequence[str]) -> Iterator[str]:
    quoted = [f"'{option}'" for option in options] + [f'"{option}"' for option in options]
    for file in files:
        # The path may be a package's folder.
        with suppress(OSError):
            lines = Path(file).read_text(errors="replace").splitlines()
            yield from (line for line in lines if any(option in line for option in quoted))


def _tokens_of_all(words: Sequence[str]) -> list[Token]:
    return list(itertools.chain.from_iterable(map(tokens_of, words)))


def _meanings(tokens: Sequence[Token]) -> list[str]:
    return [token.meaning for token in tokens]


def _is_one_number(tokens: Sequence[Token]) -> bool:
    return len(tokens) == 1 and tokens[0].number is not None


def _share_a_stem(word: str, name: str) -> bool:
    short, long = sorted((word, name), key=len)
    return word == name or (len(short) >= _SHORTEST_STEM and long.startswith(short))
