"""Feature vectors by key, in one SQLite file that any number of processes share."""

import logging
import sqlite3
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import platformdirs
from numpy.typing import NDArray

MOST_BYTES = 4 << 30

_FILE = "features-1.sqlite"
_WAIT_SECONDS = 60
_ROWS_PER_EVICTION = 64
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR", "SQLITE_CONSTRAINT")
# The time of use has a table of its own, so that a hit does not write its vector again.
_SCHEMA = """
    PRAGMA page_size = 1024;
    CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, checksum INTEGER, content BLOB);
    CREATE TABLE IF NOT EXISTS uses (key BLOB PRIMARY KEY, time REAL) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS oldest ON uses (time);
"""
_BYTES_IN_USE = """
    SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""

log = logging.getLogger(__name__)


class Cache:
    """Forgets the vectors that were used longest ago. A fault costs a warning and some time, and nothing else."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self.path: Path = platformdirs.user_cache_path("aatmatch") / _FILE
        self._most_bytes = most_bytes
        self._usable = True
        self._told: set[str] = set()

    def get(self, keys: Sequence[bytes]) -> dict[bytes, NDArray[np.float32]]:
        """The vectors of those keys that have one."""
        found = {}
        query = "SELECT checksum, CAST(content AS BLOB) FROM vectors WHERE key = ?"
        if self._usable:
            with self._surviving_faults(), self._transaction() as database:
                for key in keys:
                    for checksum, content in database.execute(query, (key,)):
                        if content and checksum == zlib.crc32(key + content):
                            found[key] = np.frombuffer(content, "<f4")
                        else:
                            self._warn("has damaged entries, which are computed again")
                _touch(database, list(found))
        return found

    def put(self, vectors: Mapping[bytes, NDArray[np.float32]]) -> None:
        contents = {key: vector.astype("<f4").tobytes() for key, vector in vectors.items()}
        rows = [(key, zlib.crc32(key + content), content) for key, content in contents.items()]
        if self._usable and rows:
            with self._surviving_faults(), self._transaction() as database:
                database.executemany("REPLACE INTO vectors VALUES (?, ?, ?)", rows)
                _touch(database, list(contents))
                _evict(database, self._most_bytes)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Each has its own connection, so the file may be deleted at any time."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with closing(sqlite3.connect(self.path, timeout=_WAIT_SECONDS, isolation_level=None)) as database, database:
            database.executescript(_SCHEMA)
            database.execute("BEGIN IMMEDIATE")
            yield database

    @contextmanager
    def _surviving_faults(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, UnicodeDecodeError) as error:  # SQLite's message can quote damaged bytes.
            code = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")
            if not isinstance(error, OSError) and code.startswith(_DAMAGE):
                with suppress(OSError):
                    self.path.unlink(missing_ok=True)
                    self._warn(f"was damaged ({error}), and starts again empty")
                    return
            self._usable = False
            self._warn(f"cannot be used ({error}), so this run goes without. XDG_CACHE_HOME sets its folder")

    def _warn(self, trouble: str) -> None:
        if trouble not in self._told:
            self._told.add(trouble)
            log.warning("The cache of features, %s, %s.", self.path, trouble)


def _touch(database: sqlite3.Connection, keys: list[bytes]) -> None:
    now = time.time()
    database.executemany("REPLACE INTO uses VALUES (?, ?)", [(key, now) for key in keys])


def _evict(database: sqlite3.Connection, most_bytes: int) -> None:
    while database.execute(_BYTES_IN_USE).fetchone()[0] > most_bytes:
        oldest = database.execute("SELECT key FROM uses ORDER BY time LIMIT ?", (_ROWS_PER_EVICTION,)).fetchall()
        database.executemany("DELETE FROM vectors WHERE key = ?", oldest)
        if database.executemany("DELETE FROM uses WHERE key = ?", oldest).rowcount < 1:
            return
