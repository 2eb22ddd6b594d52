"""Random numbers and shuffles that are pure functions of a key and a position.

With no generator state there is nothing to save or replay: any rank can ask for any step, at the same cost.
The numbers also do not depend on NumPy's release, as those of `numpy.random.Generator` may.
"""

import hashlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

Words = NDArray[np.uint64]

_FEISTEL_ROUNDS = 8
_SMALLEST_SIDE = 4  # A smaller square needs more rounds to reach every order equally often.


def named_key(*names: int | str) -> Words:
    """The key of one sequence of draws, such as `named_key(seed, "labeled", "order")`."""
    digest = hashlib.blake2b("/".join(map(str, names)).encode(), digest_size=8).digest()
    return np.frombuffer(digest, "<u8")


def random_words(key: Words, position: ArrayLike) -> Words:
    """The outputs at these positions of the SplitMix64 generator that starts at `key`. Each is a fit key."""
    word = key + np.array(position, np.uint64, ndmin=1) * np.uint64(0x9E3779B97F4A7C15)
    word ^= word >> np.uint64(30)
    word *= np.uint64(0xBF58476D1CE4E5B9)
    word ^= word >> np.uint64(27)
    word *= np.uint64(0x94D049BB133111EB)
    word ^= word >> np.uint64(31)
    return word


def random_below(key: Words, position: ArrayLike, bound: ArrayLike) -> NDArray[np.int64]:
    """Uniform integers in `[0, bound)`, for bounds far below 2**32."""
    word = random_words(key, position)
    word >>= np.uint64(32)
    word *= np.asarray(bound, np.uint64)
    word >>= np.uint64(32)
    return word.view(np.int64)


def endless_shuffle(key: Words, position: NDArray[np.int64], size: ArrayLike) -> NDArray[np.int64]:
    """The items at these positions of a walk through `range(size)` that takes a fresh order each epoch.

    An epoch's order is a Feistel cipher on the cells of the smallest square that holds the items. A cell
    beyond the last item is enciphered again until it is an item, which keeps the map one to one.
    """
    size = np.broadcast_to(size, position.shape)
    side = np.maximum(np.ceil(np.sqrt(size)).astype(np.int64), _SMALLEST_SIDE)
    epoch, item = np.divmod(position, size)
    epoch_key = random_words(key, epoch)
    pending = np.arange(len(position))
    while len(pending):
        item[pending] = _encipher(epoch_key[pending], item[pending], side[pending])
        pending = pending[item[pending] >= size[pending]]
    return item


def _encipher(key: Words, cell: NDArray[np.int64], side: NDArray[np.int64]) -> NDArray[np.int64]:
    row, column = np.divmod(cell, side)
    for turn in range(_FEISTEL_ROUNDS):
        row += random_below(key, column * _FEISTEL_ROUNDS + turn, side)
        row -= side * (row >= side)
        row, column = column, row
    return row * side + column
