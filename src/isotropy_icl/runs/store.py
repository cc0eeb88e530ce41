"""Results folders: finding, reading and atomically writing records.

FOLDER/EXPERIMENT/LABEL.KEY.json          a record
FOLDER/EXPERIMENT/LABEL.KEY.safetensors   its checkpoint, if it has one
FOLDER/EXPERIMENT/inputs/DIGEST.json      data that many records share
FOLDER/.work/                             locks, saved states and files being written
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import BaseFileLock, FileLock, Timeout
from pydantic import ValidationError

from isotropy_icl._project import shipped_root, user_path
from isotropy_icl.errors import IclError, InputError
from isotropy_icl.runs import encoding
from isotropy_icl.runs.encoding import DamagedError, NewerFormatError
from isotropy_icl.runs.experiment import Experiment, Record, U

T = TypeVar("T")

DEFAULT_FOLDER = "isotropy-results"

# Hidden files are an editor's locks, or what macOS leaves beside a copy.
_RECORD_NAME = re.compile(r"(?!\.).*([0-9a-f]{16})\.json", re.DOTALL)
_PROVENANCE = {"device": str, "hardware": str, "precision": str, "wall_seconds": int | float}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    remedy = "Restore it, or delete it and run the experiment again."
    try:
        yield
    except NewerFormatError as error:
        raise IclError(f"{path} {error}. Upgrade isotropy-icl.") from None
    except DamagedError as error:
        raise IclError(f"{path} {error}. {remedy}") from None
    except OSError as error:
        raise IclError(f"{path} cannot be read: {error.strerror}.") from None


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise IclError(
            f"Cannot write {path}: {error.strerror or error}. Finished units are kept. Make room "
            "or give a writable folder with --results, then run the command again."
        ) from None


def key_in(path: Path) -> str:
    return path.stem[-16:]


def _checkpoint_of(record: Path) -> Path:
    """The one of the same name, or else of the same key: either may have been renamed alone."""
    twin = record.with_suffix(".safetensors")
    others = record.parent.glob(f"*{key_in(record)}.safetensors")
    visible = (path for path in others if not path.name.startswith("."))
    return twin if twin.exists() else min(visible, default=twin)


def use_records(use: Callable[[Sequence[Record[U]]], T], records: Sequence[Record[U]]) -> T:
    """``use(records)``. A record whose data lacks what that needs is named, with no traceback."""
    try:
        return use(records)
    except IclError:
        raise
    except Exception as error:
        for record in records:
            try:
                use([record])
            except Exception as alone:
                if repr(alone) == repr(error):
                    with _reading(record.path):
                        raise DamagedError(f"has missing or unusable data ({error!r})") from None
        raise


class Store:
    """Reads ``folders``, of which the first to hold a record counts, and writes to the last."""

    def __init__(self, *folders: Path) -> None:
        self.folders = folders
        self.folder = folders[-1]
        self._work = self.folder / ".work"
        self._inputs: dict[Path, Any] = {}
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"The results folder {self.folder} is a file, not a folder.")

    @classmethod
    def at(cls, results: str | Path | None = None) -> "Store":
        """That folder alone, or else the shipped results and then the user's own."""
        if results is None:
            return cls(shipped_root() / "results", Path(DEFAULT_FOLDER))
        if not isinstance(results, str | os.PathLike):
            raise InputError(f"results must be the name of a folder, not {results!r:.80}.")
        return cls(user_path(results))

    def files(self, experiment: str) -> list[tuple[str, Path]]:
        """The key and path of every record, of any settings and revision."""
        found = []
        for folder in (folder / experiment for folder in self.folders):
            with _reading(folder):
                paths = sorted(folder.iterdir()) if folder.is_dir() else []
            found += [(m[1], path) for path in paths if (m := _RECORD_NAME.fullmatch(path.name))]
        return found

    def index(self, experiment: str) -> dict[str, Path]:
        return dict(reversed(self.files(experiment)))

    def read(self, experiment: Experiment[Any, U], path: Path) -> Record[U] | None:
        """The record, checked against its checksums. ``None`` if it is of another revision."""
        with _reading(path):
            fields = encoding.decode_record(path.read_bytes())
            if fields["experiment"] != experiment.name or encoding.key_of(fields) != key_in(path):
                raise DamagedError("holds another unit than its name says")
            for name, kind in _PROVENANCE.items():
                if not isinstance(fields["provenance"].get(name), kind):
                    raise DamagedError(f"has no valid {name!r} in its provenance")
            checkpoint = _checkpoint_of(path) if fields["checkpoint"] else None
            shared = path.parent / "inputs" / f"{fields['inputs']}.json"
            for needed in (checkpoint, shared if fields["inputs"] else None):
                if needed and not needed.exists():
                    raise DamagedError(f"needs {needed}, which is missing")
            if checkpoint and encoding.digest(checkpoint.read_bytes()) != fields["checkpoint"]:
                raise DamagedError(f"does not match {checkpoint}, which is truncated or changed")
        inputs = self._read_inputs(shared) if fields["inputs"] else None
        if fields["revision"] != experiment.revision:
            return None
        # Fields that are None are not stored.
        known = experiment.unit_type.model_fields
        absent = {name: None for name, field in known.items() if not field.exclude}
        try:
            unit = experiment.unit_type.model_validate(absent | fields["unit"])
        except ValidationError as error:
            name = ".".join(map(str, error.errors()[0]["loc"])) or "settings"
            raise IclError(
                f"{path} has a unit whose {name} this version does not know. "
                "Upgrade isotropy-icl, or move the file away."
            ) from None
        return Record(unit, fields["data"], fields["provenance"], path, checkpoint, inputs)

    def _read_inputs(self, path: Path) -> Any:
        if path not in self._inputs:
            with _reading(path):
                inputs = encoding.decode_json(path.read_bytes())
                if encoding.digest_json(inputs) != path.stem:
                    raise DamagedError("was changed after it was written")
            self._inputs[path] = inputs
        return self._inputs[path]

    def record_path(self, experiment: str, label: str, key: str) -> Path:
        name = "-".join(re.findall(r"[A-Za-z0-9_]+", label))[-80:].strip("-") or "unit"
        return self.folder / experiment / f"{name}.{key}.json"

    def prepare(self, experiment: str, inputs: Any = None) -> None:
        """Make the folders and store the shared inputs. A bad disk fails here, before the work."""
        with _writing(self.folder):
            self._work.mkdir(parents=True, exist_ok=True)
            (self.folder / experiment).mkdir(exist_ok=True)
            with FileLock(self._work / "folder.lock"):
                self._write(self._work / ".gitignore", b"*\n")
                if inputs is None:
                    return
                path = self.folder / experiment / "inputs" / f"{encoding.digest_json(inputs)}.json"
                path.parent.mkdir(exist_ok=True)
                if not path.exists():
                    self._write(path, encoding.to_json(inputs).encode())
                self._read_inputs(path)

    def try_lock(self, key: str) -> BaseFileLock | None:
        """The sole right to write a unit's files. The system frees it if the process dies."""
        lock = FileLock(self._work / f"{key}.lock")
        with _writing(Path(lock.lock_file)), suppress(Timeout):
            lock.acquire(blocking=False)
            return lock
        return None

    def unlock(self, lock: BaseFileLock, *, finished: bool) -> None:
        lock.release()
        # Two processes may both lock a deleted file. That is harmless once nothing is left to do.
        if finished:
            with suppress(OSError):
                Path(lock.lock_file).unlink()

    def _write(self, path: Path, content: bytes) -> None:
        # The caller holds a lock, so the name can be fixed: a retry replaces what a crash left.
        draft = self._work / f"{path.name}.draft"
        with _writing(path):
            try:
                with draft.open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    def write_record(self, path: Path, record: bytes, checkpoint: bytes | None) -> None:
        """Add a record, under its unit's lock. One that is there already stays as it is."""
        if path.exists():
            return
        if checkpoint:  # first, so that no record is ever seen without it
            self._write(path.with_suffix(".safetensors"), checkpoint)
        self._write(path, record)

    def state_path(self, key: str) -> Path:
        return self._work / f"{key}.state"

    def write_state(self, key: str, state: bytes) -> None:
        self._write(self.state_path(key), state)

    def read_state(self, key: str) -> bytes | None:
        """Raises ``DamagedError`` for a state that cannot be trusted."""
        try:
            state = self.state_path(key).read_bytes()
        except FileNotFoundError:
            return None
        encoding.state_header(state)
        return state

    def drop_states(self, key: str) -> None:
        for path in self._work.glob(f"{key}*"):
            if path.suffix != ".lock":
                path.unlink(missing_ok=True)

    def started(self) -> dict[str, float]:
        """The share done of each unit that has a saved state, by key."""
        shares: dict[str, float] = {}
        for path in self._work.glob("*.state"):
            with suppress(OSError, DamagedError):
                header = encoding.state_header(path.read_bytes())
                shares[path.stem] = header["fraction"]
        return shares

    def has_log(self, key: str) -> bool:
        return (self._work / f"{key}.log").exists()

    def write_log(self, key: str, text: str) -> Path:
        path = self._work / f"{key}.log"
        self._write(path, text.encode(errors="replace"))
        return path
