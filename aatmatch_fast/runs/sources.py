"""A run's data, whether it is named or passed from Python."""

import json
from dataclasses import dataclass

from aatmatch_fast import data
from aatmatch_fast.config.data import DataSettings
from aatmatch_fast.config.layers import IN_MEMORY
from aatmatch_fast.data.facts import content_digest
from aatmatch_fast.errors import InputError


@dataclass(frozen=True)
class Prepared:
    """A data set that is decoded already, in the role of a `Source`."""

    dataset: data.Dataset

    @property
    def pool_size(self) -> int:
        return len(self.dataset.train)

    @property
    def has_held_out(self) -> bool:
        return self.dataset.test is not None or self.dataset.val is not None

    def format(self, settings: DataSettings) -> data.ImageFormat:
        return self.dataset.train.images.format

    def digest(self) -> str:
        return content_digest(json.dumps(data.fingerprint(self.dataset)))

    def decode(self, settings: DataSettings) -> data.Dataset:
        data.check_format(self.dataset, settings)
        return self.dataset


DataFacts = data.Source | Prepared


class Reader:
    """Lists, hashes and decodes each source once, for all the runs that share it."""

    def __init__(self, given: data.Dataset | data.Source | None = None) -> None:
        if not isinstance(given, data.Dataset | data.Source | None):
            raise InputError(
                f"The data must come from data.from_arrays or data.from_torch, not {type(given).__name__}."
            )
        self.given = Prepared(given) if isinstance(given, data.Dataset) else given
        self._sources: dict[str, DataFacts] = {}
        self._digests: dict[str, str] = {}
        self._datasets: dict[str, data.Dataset] = {}

    def open(self, name: str) -> DataFacts:
        if self.given is None and name == IN_MEMORY:
            raise InputError("This run trains on data from Python. Pass the data to Trainer again.")
        if name not in self._sources:
            self._sources[name] = self.given or data.Source.open(name)
        return self._sources[name]

    def digest(self, name: str) -> str:
        if name not in self._digests:
            self._digests[name] = self.open(name).digest()
        return self._digests[name]

    def decode(self, settings: DataSettings) -> data.Dataset:
        key = repr(settings.model_dump(exclude={"labels", "split"}))
        if key not in self._datasets:
            self._datasets[key] = self.open(settings.source).decode(settings)
        return self._datasets[key]
