"""A site's side of private set intersection (OpenMined's PSI: ECDH blinding, sizes only).

The items are hashes of image files. Another site learns how many it shares with this one's training split.
"""

from dataclasses import asdict
from importlib.util import find_spec
from typing import Any

import numpy as np

from fedaim.data.overlap import find_overlaps
from fedaim.data.samples import Dataset
from fedaim.federation.overlap import Overlap
from fedaim.federation.protocol import Reply
from fedaim.settings.base import SPLITS
from fedaim.settings.schema import Agreement
from fedaim.storage.checkpoints import Arrays
from fedaim.storage.formats import OVERLAPS
from fedaim.storage.run_folder import RunFolder


def can_check_overlaps() -> bool:
    return find_spec("private_set_intersection") is not None


class OverlapCheck:
    def __init__(self, agreement: Agreement, name: str, dataset: Dataset, folder: RunFolder) -> None:
        import private_set_intersection.python as psi

        self._psi, self._name = psi, name
        self._names = [member.name for member in agreement.clients]
        self._items = {s: sorted({dataset.digests[image] for image in dataset.images(s)}) for s in SPLITS}
        self._asker = psi.client.CreateWithNewKey(False)
        self._folder, self._own_leaks = folder, find_overlaps({name: dataset})

    def ask(self) -> Reply:
        requests = {split: _pack(self._asker.CreateRequest(items)) for split, items in self._items.items()}
        others = [i for i, name in enumerate(self._names) if name != self._name]
        return Reply({f"{i}.{split}": request for i in others for split, request in requests.items()})

    def answer(self, requests: Arrays) -> Reply:
        psi, answers = self._psi, {}
        holder = psi.server.CreateWithNewKey(False)
        setup = _pack(holder.CreateSetupMessage(0.0, 1, self._items["train"], psi.DataStructure.RAW))
        for i in range(len(self._names)):
            for key in (key for split in SPLITS if (key := f"{i}.{split}") in requests):
                answers[f"{i}.setup"] = setup
                answers[key] = _pack(holder.ProcessRequest(psi.Request.FromString(requests[key].tobytes())))
        return Reply(answers)

    def count(self, answers: Arrays) -> Reply:
        numbers: dict[str, float] = {split: len(items) for split, items in self._items.items()}
        found, asked = [], {self._names[i] for i in range(len(self._names)) if f"{i}.setup" in answers}
        if self._folder.overlaps.exists():  # a site that is away now keeps what an earlier check found
            found = [overlap for overlap in saved_overlaps(self._folder) if overlap.trainer not in asked]
        for i, trainer in enumerate(self._names):
            for split in (split for split in SPLITS if f"{i}.{split}" in answers):
                setup = self._psi.ServerSetup.FromString(answers[f"{i}.setup"].tobytes())
                response = self._psi.Response.FromString(answers[f"{i}.{split}"].tobytes())
                numbers[f"{i}.{split}"] = common = self._asker.GetIntersectionSize(setup, response)
                if common:
                    found.append(Overlap(trainer, self._name, split, common, len(self._items[split])))
        OVERLAPS.write(self._folder.overlaps, {"overlaps": [asdict(overlap) for overlap in found]})
        # Its own held-out images among its own training images, so that the server's report warns of those too.
        numbers |= {f"{self._names.index(self._name)}.{leak.split}": leak.images for leak in self._own_leaks}
        return Reply(numbers=numbers)


def saved_overlaps(folder: RunFolder) -> list[Overlap]:
    stored = OVERLAPS.read(folder.overlaps)["overlaps"] if folder.overlaps.exists() else []
    return [Overlap(**overlap) for overlap in stored]


def _pack(message: Any) -> np.ndarray:
    return np.frombuffer(message.SerializeToString(), dtype=np.uint8)
