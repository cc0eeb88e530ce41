"""Results folders: finding, checking and atomically writing records. The manual has the format."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from filelock import BaseFileLock, FileLock, Timeout
from pydantic import ValidationError

from isotropy_icl._project import shipped_root, user_path
from isotropy_icl.errors import IclError, InputError
from isotropy_icl.runs.experiment import Experiment, Record

FORMAT = 1

_KEYED = {"experiment": str, "revision": int, "unit": dict, "inputs": str | None}
_FIELDS = {"format": int, **_KEYED, "checkpoint": str | None, "provenance": dict, "data": dict}
_PROVENANCE = {"device": str, "hardware": str, "precision": str, "wall_seconds": int | float}


def to_json(value: Any, **options: Any) -> str:
    """Arrays become lists. NaN and infinity raise ``ValueError``."""
    compact: dict[str, Any] = {"separators": (",", ":"), "allow_nan": False}
    return json.dumps(value, default=lambda array: array.tolist(), **compact | options)


def digest(value: Any) -> str:
    """Of bytes, or else of values and not their layout, so that git may change line endings."""
    content = value if isinstance(value, bytes) else to_json(value, sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()


def key_of(fields: Mapping[str, Any]) -> str:
    return digest({name: fields[name] for name in _KEYED})[:16]


def seal(fields: Mapping[str, Any]) -> bytes:
    """The fields and their checksum as a JSON object, one field a line."""
    sealed = {**fields, "sha256": digest(fields)}
    lines = ",\n".join(f'"{name}":{to_json(value)}' for name, value in sealed.items())
    return f"{{\n{lines}\n}}\n".encode()


def damaged(path: Path, fault: str) -> IclError:
    return IclError(f"{path} {fault}. Restore it, or delete it and run the experiment again.")


def _unseal(path: Path) -> dict[str, Any]:
    try:
        fields = dict(json.loads(path.read_bytes()))
        is_intact = fields.pop("sha256", None) == digest(fields)
    except (ValueError, TypeError):
        raise damaged(path, "is truncated or is not a JSON record") from None
    if isinstance(version := fields.get("format"), int) and version > FORMAT:
        raise IclError(f"{path} has format {version}, not {FORMAT}. Upgrade isotropy-icl.")
    for part, kinds in (fields, _FIELDS), (fields.get("provenance", {}), _PROVENANCE):
        for name, kind in kinds.items():
            if not isinstance(part.get(name, ...), kind):
                raise damaged(path, f"has no valid {name!r} field")
    if not is_intact:
        raise damaged(path, "was changed after it was written: its checksum does not match")
    return fields


def _keyed_files(folder: Path, suffix: str) -> dict[Path, str]:
    # Hidden files are an editor's locks, or what macOS leaves beside a copy.
    name = re.compile(rf"(?!\.).*([0-9a-f]{{16}})\.{suffix}", re.DOTALL)
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return {path: match[1] for path in paths if (match := name.fullmatch(path.name))}


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise IclError(
            f"Cannot write {path}: {error.strerror or error}. Finished units are kept. Make room "
            "or give a writable folder with --results, then run the command again."
        ) from None


class Store:
    """Reads ``folders``, of which the first to hold a record counts, and writes to the last."""

    def __init__(self, *folders: Path) -> None:
        self.folders, self.folder = folders, folders[-1]
        self.work = self.folder / ".work"  # locks, saved states, tracebacks and drafts
        self._inputs: dict[Path, Any] = {}
        if self.folder.is_file():
            raise InputError(f"The results folder {self.folder} is a file, not a folder.")

    @classmethod
    def at(cls, results: str | Path | None = None) -> Self:
        """That folder alone, or else the shipped results and then the user's own."""
        usual = shipped_root() / "results", Path("isotropy-results")
        return cls(user_path(str(results))) if results else cls(*usual)

    def files(self, experiment: str) -> dict[Path, str]:
        """Every record of any settings and revision, with its key."""
        found = (_keyed_files(folder / experiment, "json") for folder in self.folders)
        return {path: key for files in found for path, key in files.items()}

    def index(self, experiment: str) -> dict[str, Path]:
        return {key: path for path, key in reversed(self.files(experiment).items())}

    def read(self, experiment: Experiment, path: Path) -> Record | None:
        """The record, checked against its checksums. ``None`` if it is of another revision."""
        fields, key, checkpoint, inputs = _unseal(path), path.stem[-16:], None, None
        if fields["experiment"] != experiment.name or key_of(fields) != key:
            raise damaged(path, "holds another unit than its name says")
        try:
            if fields["checkpoint"]:  # either file may have been renamed alone
                named = [p for p, k in _keyed_files(path.parent, "safetensors").items() if k == key]
                twin = path.with_suffix(".safetensors")
                checkpoint = twin if twin in named else min(named, default=twin)
                if digest(checkpoint.read_bytes()) != fields["checkpoint"]:
                    raise damaged(path, f"needs {checkpoint}, which is truncated or changed")
            if fields["inputs"]:
                inputs = self._read_inputs(path.parent / "inputs" / f"{fields['inputs']}.json")
        except FileNotFoundError as error:
            raise damaged(path, f"needs {error.filename}, which is missing") from None
        if fields["revision"] != experiment.REVISION:
            return None
        try:
            unit = experiment.read_unit(fields["unit"])
        except ValidationError:
            raise IclError(
                f"{path} has settings that this version does not know. Upgrade isotropy-icl, or "
                "move the file away."
            ) from None
        return Record(unit, fields["data"], fields["provenance"], path, checkpoint, inputs)

    def _read_inputs(self, path: Path) -> Any:
        if path not in self._inputs:
            with suppress(ValueError):
                if digest(inputs := json.loads(path.read_bytes())) == path.stem:
                    return self._inputs.setdefault(path, inputs)
            raise damaged(path, "was changed after it was written")
        return self._inputs[path]

    def prepare(self, experiment: str, inputs: Any) -> None:
        """Make the folders and store the shared inputs. A bad disk fails here, before the work."""
        with _writing(self.folder):
            self.work.mkdir(parents=True, exist_ok=True)
            with FileLock(self.work / "folder.lock"):
                self.write(self.work / ".gitignore", b"*\n")
                if inputs is not None:
                    path = self.folder / experiment / "inputs" / f"{digest(inputs)}.json"
                    if not path.exists():
                        self.write(path, to_json(inputs).encode())
                    self._read_inputs(path)

    def try_lock(self, key: str) -> BaseFileLock | None:
        """The sole right to write a unit's files. The system frees it if the process dies."""
        lock = FileLock(self.work / f"{key}.lock")
        with _writing(self.work), suppress(Timeout):
            lock.acquire(blocking=False)
            return lock
        return None

    def write(self, path: Path, content: bytes) -> None:
        # The caller holds a lock, so the name can be fixed: a retry replaces what a crash left.
        draft = self.work / f"{path.name}.draft"
        with _writing(path):
            try:
                with draft.open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                path.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    def add(self, path: Path, record: bytes, checkpoint: bytes | None) -> None:
        """Add a record, under its unit's lock. One that is there already stays as it is."""
        if not path.exists():
            if checkpoint:  # first, so that no record is ever seen without it
                self.write(path.with_suffix(".safetensors"), checkpoint)
            self.write(path, record)
        self.tidy(path.stem[-16:])

    def tidy(self, key: str) -> None:
        """After a unit has finished. Two commands may then both lock it, which does no harm."""
        for path in self.work.glob(f"{key}.*"):
            path.unlink(missing_ok=True)

    def copy(self, experiment: str, records: list[Record]) -> int:
        """Add other folders' records, with all that they need. Returns how many were new."""
        present = self.index(experiment)
        new = [record for record in records if record.path.stem[-16:] not in present]
        for record in new:
            self.prepare(experiment, record.inputs)
            if not (lock := self.try_lock(record.path.stem[-16:])):
                raise IclError(f"A run is computing {record.path.name} in {self.folder}.")
            try:
                weights = record.checkpoint.read_bytes() if record.checkpoint else None
                path = self.folder / experiment / record.path.name
                self.add(path, record.path.read_bytes(), weights)
            finally:
                lock.release()
        return len(new)
