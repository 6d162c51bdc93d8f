"""A run's checkpoints: which to resume from, and which must outlive the next save."""

import logging
from typing import Any

from clipx._base.display import listing
from clipx._base.types import PyTree
from clipx._recovery import arrays, handover
from clipx._recovery.ledger import Entry, Ledger
from clipx._recovery.processes import Processes, Unreadable
from clipx._reports.errors import UnhealthyRunError
from clipx._upgrade import is_outdated, upgrade

LOGGER = logging.getLogger("clipx")


class Shelf:
    def __init__(self, store: Any) -> None:
        self.store, self.ledger = store, Ledger()
        # The arrays that were never finite, such as masks. None until a state has shown them.
        self.excused: frozenset[str] | None = None

    def is_empty(self, like: PyTree) -> bool:
        self.store.processes = Processes(like)
        return not (self.store.folders() or self.store.numbers())

    def resume(self, like: PyTree) -> PyTree:
        """The newest checkpoint that can be used."""
        folders = sorted(self.store.folders(), key=lambda x: x.began)
        for number in set(self.store.numbers()) - {x.number for x in folders}:
            LOGGER.warning("Recovery: checkpoint %d cannot be used: it has no metadata.", number)
        own = max((x for x in folders if x.ledger), key=_order, default=None)
        ledger = self.ledger = Ledger.from_json(own.ledger) if own else Ledger()
        last = ledger.entries[-1] if own else None
        theirs = [x.number for x in folders if not (x.ledger or (own and x.began < own.began))]
        ledger.entries += [Entry(x, x, 0, None) for x in dict.fromkeys(theirs)]
        entry, state = self.load(ledger.entries, like, with_data=True)
        if not self.store.numbers():
            LOGGER.warning("Recovery: resuming from a copy in %s.", self.store.kept_folder)
        if entry.checksum is None:
            entry = self._adopted(entry, last, state)
        # No number is used twice, so a checkpoint that cannot be read today is never replaced.
        ledger.position = max([ledger.position, *self.store.numbers()])
        ledger.go_back(entry)
        return state

    def _adopted(self, entry: Entry, last: Entry | None, state: PyTree) -> Entry:
        """The user's own checkpoint. The pilot's clock says how far it is past the `last` one."""
        clock, found = handover.sight(state).clock, arrays.survey(state)
        new = entry._replace(clock=clock, checksum=found.checksum, healthy=found.healthy)
        if last is not None and clock >= last.clock:
            self.ledger.position = max(last.number, last.position) + clock - last.clock
            new = new._replace(step=last.step + clock - last.clock, position=self.ledger.position)
        self.ledger.entries[self.ledger.entries.index(entry)] = new
        LOGGER.warning("Recovery: resuming from your checkpoint %d, at step %d.", *new[:2])
        return new

    def located(self, entries: list[Entry], folders: list[Any] | None = None) -> dict[Entry, Any]:
        """Those that are still there, each with its folder."""
        found = {
            (x.number, x.ledger and Entry(*x.ledger["entries"][-1]).checksum): x
            for x in sorted(reversed(folders or self.store.folders()), key=_order)
        }
        pairs = [
            (x, found.get((x.number, x.checksum), found.get((x.number, None)))) for x in entries
        ]
        return {entry: folder for entry, folder in pairs if folder}

    def load(self, entries: list[Entry], like: PyTree, with_data: bool) -> tuple[Entry, PyTree]:
        """The last of `entries` that is whole."""
        causes = []
        for entry, folder in reversed(self.located(entries).items()):
            try:
                state = self._checked(entry, self.store.load(folder, arrays.target(like)), like)
                if with_data:
                    self.store.load_data(folder)
                return entry, state
            except Unreadable as error:
                state = None
                causes.append(f"checkpoint {entry.number} cannot be used: {error}")
                LOGGER.warning("Recovery: %s", causes[-1])
        raise UnhealthyRunError(
            f"No good checkpoint in {self.store.directory} can be restored into this state, and "
            f"none was changed. {'; '.join(causes[:3])}"
        )

    def _checked(self, entry: Entry, saved: PyTree, like: PyTree) -> PyTree:
        outdated = is_outdated(saved)
        state = arrays.typed_like(upgrade(saved, like=like) if outdated else saved, like)
        found = arrays.survey(state)
        if entry.checksum not in (
            None,
            arrays.host_checksum(saved) if outdated else found.checksum,
        ):
            raise Unreadable("its values or dtypes are not those that were saved")
        if self.excused is None and entry.checksum is not None:
            self.excused = found.spoiled
        if bad := self.spoiled(found):
            raise Unreadable(f"{listing(bad, 3)} hold NaN or Inf")
        return state

    def spoiled(self, found: arrays.Survey) -> list[str]:
        return sorted(found.spoiled - (self.excused or set()))

    def save(self, state: PyTree, entry: Entry, needed: list[Entry], metrics: Any) -> None:
        """Until it is complete, the one that a restart would resume from stays."""
        there = self.located(self.ledger.entries, folders := self.store.folders())
        self.store.claim()
        latest = list(there)[-1:]
        replaced = [x for x in latest if x.number == entry.number]
        self.store.keep(folders, [there[x] for x in needed + replaced], [there[x] for x in latest])
        self.ledger.entries = [*(x for x in there if x in needed or x not in replaced), entry]
        self.ledger.saves += 1
        self.store.save(entry.number, state, self.ledger.as_json(), metrics, bool(replaced))
        theirs = {
            x.number for x in folders if not x.ledger and x.path.parent == self.store.directory
        }
        for number in theirs - set(self.store.numbers()):
            LOGGER.warning("Recovery: the manager's retention deletes your checkpoint %d.", number)

    def settle(self, needed: list[Entry]) -> None:
        """Waits for the latest save. Then only it and those that are `needed` have copies."""
        there = self.located(self.ledger.entries, folders := self.store.folders())
        self.store.claim()
        wanted = [there[x] for x in needed if x in there]
        self.store.keep(folders, wanted, list(there.values())[-1:])


def _order(folder: Any) -> tuple[int, int]:
    return (folder.ledger or {}).get("saves", 0), folder.began
