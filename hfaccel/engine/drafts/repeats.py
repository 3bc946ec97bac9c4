"""Follows how far a row's text repeats itself, so that the host knows when a long draft pays.

What followed the longest earlier match is scored against the true tokens, drafted or not. So a
call learns for free how far to trust a match of each length.
"""

import sys

import numpy as np

from hfaccel.kernels.drafts import trees
from hfaccel.kernels.drafts.nodes import MAX_NODES

MIN_MATCH = 2
MAX_MATCH = int(trees.MAX_MATCH)
# By the match's bit length: the share of guesses that are right in ordinary text.
_PRIORS = (0.0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95)
_PRIOR_WEIGHT = 4.0
_MEMORY = 0.98
_BIT_LENGTHS = np.array([min(x, MAX_MATCH).bit_length() for x in range(MAX_MATCH + MAX_NODES)])


class Acceptance:
    """The recent share of right guesses, by the bit length of their match."""

    def __init__(self) -> None:
        self.rates = list(_PRIORS)
        self._weights = [_PRIOR_WEIGHT] * len(_PRIORS)

    def record(self, match: int, is_right: bool) -> None:
        index = match.bit_length()
        self._weights[index] = weight = self._weights[index] * _MEMORY + 1
        self.rates[index] += (is_right - self.rates[index]) / weight

    def expected(self, matches: list[int]) -> np.ndarray:
        """Return [matches, drafts]: how many of the first 1, 2, ... drafts will be right."""
        lengths = np.array(matches)[:, None] + np.arange(MAX_NODES - 1)
        return np.array(self.rates)[_BIT_LENGTHS[lengths]].cumprod(1).cumsum(1)


class Repeats:
    """One row's tokens as a string, a character each, so that Python's own search can be used."""

    def __init__(self, ids: np.ndarray, acceptance: Acceptance) -> None:
        codes = ids.clip(0, sys.maxunicode).astype("<u4")
        self._text = codes.tobytes().decode("utf-32-le", "surrogatepass")
        self._acceptance = acceptance
        self._unread: list[int] = []
        self._match = 0  # So many last tokens also come before `_next`.
        self._next = 0
        self._search()

    def add(self, token: int) -> None:
        self._unread.append(token)

    def longest_match(self) -> int:
        """Count the last tokens that also occur earlier. It searches the text at most once."""
        begin = len(self._text)
        self._text += "".join(map(chr, self._unread))
        self._unread.clear()
        for character in self._text[begin:]:
            is_right = self._match > 0 and self._text[self._next] == character
            if self._match:
                self._acceptance.record(self._match, is_right)
            if not is_right:
                self._search()
                break
            self._match = min(self._match + 1, MAX_MATCH)
            self._next += 1
        return self._match

    def _search(self) -> None:
        text = self._text
        self._match = 0
        length = MIN_MATCH
        while length <= min(MAX_MATCH, len(text)):
            if (start := text.rfind(text[-length:], 0, len(text) - 1)) < 0:
                break
            self._next = start + length
            most = min(MAX_MATCH, self._next)
            while length < most and text[self._next - length - 1] == text[-length - 1]:
                length += 1
            self._match = length
            length += 1
