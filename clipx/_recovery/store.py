"""Everything that touches Orbax.

The user's manager names, writes and deletes checkpoints by its own options, and has no public way
to spare one. So what must outlive its retention lies in a subfolder too.
"""

import contextlib
import functools
import os
import re
import time
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from clipx._base.types import PyTree
from clipx._recovery.processes import Processes, Unreadable
from clipx._upgrade import is_outdated

_KEY, _KEPT, _METADATA = "clipx_recovery", "clipx_kept", "_CHECKPOINT_METADATA"
# A folder's name: the manager's prefix and its number. Plus signs tell copies of one number apart,
# and an unfinished one has an ending.
_NAME = re.compile(r"(.*?)(\d+)\+*(\.partial|\.orbax-checkpoint-tmp.*)?")


class Folder(NamedTuple):
    path: Any
    number: int
    began: int  # The time of its save, which a copy shares.
    ledger: dict[str, Any] | None  # None if the user's own code saved it.


class Store:
    read_only = False

    def __init__(self, manager: Any, item: str | None, iterators: Mapping[str, Any]) -> None:
        self._is_v1 = isinstance(manager, ocp.v1.training.Checkpointer)
        if not (self._is_v1 or isinstance(manager, ocp.CheckpointManager)):
            raise TypeError(
                f"`manager` must be Orbax's CheckpointManager or its v1 Checkpointer: {manager!r}."
            )
        self._manager, self._iterators = manager, dict(iterators)
        self._item = item or ("state" if iterators or self._is_v1 else None)
        self.directory, self.kept_folder = manager.directory, manager.directory / _KEPT
        self.wait = manager.wait if self._is_v1 else manager.wait_until_finished
        self.processes, self._known = Processes(()), dict[Any, Folder]()
        self._prefix: str | None = None
        self._args: Any = ocp.args.StandardSave
        self._owner: str | None = None
        self._token = uuid.uuid4().hex
        if not self._is_v1:
            # Its options are private. Only a read-only manager ignores a request to delete nothing.
            with contextlib.suppress(FileNotFoundError):
                manager.delete(-1)
                self.read_only = True

    def numbers(self) -> list[int]:
        manager = self._manager
        return [x.step for x in manager.checkpoints] if self._is_v1 else list(manager.all_steps())

    def is_due(self, number: int) -> bool:
        return not self.read_only and self._manager.should_save(number)

    def is_preempted(self, number: int) -> bool:
        return not self.read_only and ocp.multihost.reached_preemption(number)

    def folders(self) -> list[Folder]:
        """The manager's checkpoints and then the kept ones, once the latest save has ended."""
        self.wait()
        numbers, found = set(self.numbers()), {}
        if self._prefix is None and numbers:
            self._prefix, self._owner = self._find_prefix(numbers), None
        if self._owner is None:
            self._owner = self._read_owner()
        live = [x for x in _named(self.directory) if x[1] == self._prefix and x[2] in numbers]
        for path, _, number, ending in live + self._kept():
            if not ending:
                with contextlib.suppress(Unreadable):
                    found[path] = self._known.get(path) or self._folder(path, number)
        self._known = found
        return list(found.values())

    def _folder(self, path: Any, number: int) -> Folder:
        def read() -> Folder:
            found = ocp.metadata.get_step_metadata(path)
            if found.init_timestamp_nsecs is None or found.commit_timestamp_nsecs is None:
                raise Unreadable("it is not complete")
            ledger = (found.custom_metadata or {}).get(_KEY)
            return Folder(path, number, found.init_timestamp_nsecs, ledger)

        return self.processes.all_read(read)

    def _find_prefix(self, numbers: set[int]) -> str:
        """The manager hides its format, and other folders may be named alike."""
        live = {(x[1], x[2]): x[0] for x in _named(self.directory) if not x[3]}
        found = {x for x, _ in live if all((x, number) in live for number in numbers)}
        if len(found) > 1:
            ask = self._manager.checkpointables_metadata if self._is_v1 else self._manager.metadata
            began = ask(last := max(numbers)).init_timestamp_nsecs
            for prefix in sorted(found):
                with contextlib.suppress(Unreadable):
                    if self._folder(live[prefix, last], last).began == began:
                        continue
                found.remove(prefix)
        if len(found) > 1:  # The user has copied a checkpoint.
            found = {x for x in found if (self.kept_folder / f"{x}owner").exists()}
        if len(found) != 1:
            raise ValueError(
                f"The manager's folders cannot be told from the others in {self.directory}. They "
                "must end in their numbers. Move any copy of one elsewhere."
            )
        return found.pop()

    def _kept(self) -> list[Any]:
        """While the manager holds nothing, its prefix is not known, and copies get none."""
        kept, others = _named(self.kept_folder), {x[1] for x in _named(self.directory)}
        unclaimed = {x[1] for x in kept} - others if self._prefix is None else {""} - others
        return [x for x in kept if x[1] == self._prefix or x[1] in unclaimed]

    def _read_owner(self) -> str:
        file = self.kept_folder / f"{self._prefix or ''}owner"
        return self.processes.all_read(lambda: file.read_text() if file.exists() else "")

    def claim(self) -> None:
        """Of two runs that have read this directory, only the first to write may go on."""
        if self._prefix is None:
            return
        if self.processes.from_first(self._read_owner() != self._owner):
            raise RuntimeError(f"Another run is saving to {self.directory}, so this one has not.")
        if self._owner != self._token:
            file, self._owner = self.kept_folder / f"{self._prefix}owner", self._token
            self.processes.first_does(lambda: self.kept_folder.mkdir(exist_ok=True))
            self.processes.first_does(file.write_text, self._token)

    def is_saving(self) -> bool:
        return bool(self.processes.from_first(self._manager.is_saving_in_progress()))

    def keep(self, folders: list[Folder], needed: list[Folder], spared: list[Folder]) -> None:
        """The subfolder gets a copy of those `needed`, and loses all others but those `spared`."""
        kept = {x.began: x.path for x in folders if x.path.parent == self.kept_folder}
        stay = {kept.get(x.began) for x in needed + spared}
        for path, *_ in self._kept():
            if path not in stay:
                self._known.pop(path, None)
                self.processes.first_does(_remove, path)
        for x in {x.began: x for x in needed if x.began not in kept}.values():
            self.processes.first_does(_copy, x.path, self._free(x.path.name))

    def _free(self, name: str) -> Any:
        taken = self.processes.from_first((self.kept_folder / name).exists())
        return self._free(f"{name}+") if taken else self.kept_folder / name

    def save(self, number: int, state: PyTree, ledger: Any, metrics: Any, replace: bool) -> None:
        """If the manager will not hold it, it is written to the subfolder before this returns."""
        for old in self.folders() if replace else ():
            if old.number == number and old.ledger and old.path.parent == self.directory:
                # The manager's own `delete` may return before it is done, or only move the folder.
                self.processes.first_does(_remove, self._known.pop(old.path).path)
                self._manager.reload()
        if free := number not in self.numbers():
            self._write(number, state, force=True, metrics=metrics, custom_metadata={_KEY: ledger})
        if not (free and number in self.numbers()):
            self.folders()
            path = self._free(f"{self._prefix or ''}{number}")
            items = {self._item or "default": ocp.args.StandardSave(state)} | self._data("Save")
            with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as own:
                own.save(path, args=ocp.args.Composite(**items), custom_metadata={_KEY: ledger})

    def _write(self, number: int, state: PyTree, **settings: Any) -> None:
        def save(args: Any) -> None:
            if self._item:
                args = ocp.args.Composite(**{self._item: args}, **self._data("Save"))
            self._manager.save(number, args=args, **settings)

        if self._is_v1:
            items = {self._item: state} | self._iterators
            self._manager.save_checkpointables_async(number, items, **settings)
            return
        try:
            save(self._args(state))
        except ValueError:  # A manager takes only the arguments of its handler, and hides which.
            if self._args is ocp.args.PyTreeSave:
                raise
            # The failed save is still making its folder in the background, which this one replaces.
            time.sleep(1)
            save(ocp.args.PyTreeSave(state))
            self._args = ocp.args.PyTreeSave

    def _data(self, verb: str) -> dict[str, Any]:
        if not self._iterators:
            return {}
        import grain  # type: ignore[import-untyped, import-not-found, unused-ignore]

        kind = getattr(grain.checkpoint, f"Checkpoint{verb}")
        return {name: kind(iterator) for name, iterator in self._iterators.items()}

    def load(self, folder: Folder, like: PyTree) -> PyTree:
        """With no barrier, at which one process could wait for another whose shard is damaged.

        A checkpoint of an earlier format comes back as it was saved, in host memory.
        """
        path, handler = folder.path / (self._item or "default"), ocp.StandardCheckpointHandler()
        args: Any = ocp.args.StandardRestore(like)
        if is_outdated(layout := self.processes.all_read(lambda: handler.metadata(path).tree)):
            on_host = jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), layout)
            handler, args = ocp.PyTreeCheckpointHandler(), ocp.args.PyTreeRestore(None, on_host)
        return self.processes.all_read(lambda: handler.restore(path, args=args))

    def load_data(self, folder: Folder) -> None:
        for name, args in self._data("Restore").items():
            restore = ocp.args.get_registered_handler_cls(args)().restore
            self.processes.all_read(functools.partial(restore, folder.path / name, args=args))


def _named(directory: Any) -> list[tuple[Any, str, int, str | None]]:
    """Each path that is named as a checkpoint is, with its prefix, its number and its ending."""
    paths = sorted(directory.iterdir()) if directory.exists() else []
    return [(x, m[1], int(m[2]), m[3]) for x in paths if (m := _NAME.fullmatch(x.name))]


def _copy(source: Any, target: Any) -> None:
    """A hard link takes no space and no time. A copy counts once its metadata is there."""
    target.mkdir(parents=True)
    for x in sorted(source.iterdir(), key=lambda x: x.name == _METADATA):
        if x.is_dir():
            _copy(x, target / x.name)
            continue
        try:
            os.link(x, target / x.name)
        except OSError:  # An object store has none.
            x.copy(target / x.name)


def _remove(path: Any) -> None:
    (path / _METADATA).unlink(missing_ok=True)
    path.rmtree()
