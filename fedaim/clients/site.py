"""One site in a federation: it takes the shared weights, trains, and answers with their difference."""

import hashlib
from dataclasses import asdict
from functools import cached_property

import numpy as np
import torch
from torch import nn

from fedaim.clients.incoming import check_weights
from fedaim.clients.overlap import OverlapCheck
from fedaim.clients.privacy import clip_and_noise, epsilon
from fedaim.data.samples import Dataset
from fedaim.eval.results import ClientResult
from fedaim.features.batches import Batches
from fedaim.features.extraction import Features
from fedaim.federation.compression import compress, decompress
from fedaim.federation.protocol import DECODER_PREFIX, DISAGREES, OUT_OF_TURN, TEACHING_TASK, Refusal, Reply, is_lent
from fedaim.models.building import new_model
from fedaim.models.captioning.self_critical import train_self_critically
from fedaim.settings.member import Member
from fedaim.settings.schema import Agreement
from fedaim.storage.checkpoints import Arrays, load_checkpoint, save_checkpoint
from fedaim.storage.run_folder import RunFolder
from fedaim.training.learner import Learner, load_weights_into, weights_of
from fedaim.training.trainer import Trainer


class Site:
    def __init__(
        self, agreement: Agreement, member: Member, dataset: Dataset, features: Features, folder: RunFolder
    ) -> None:
        self.agreement, self.member, self.dataset, self.folder = agreement, member, dataset, folder
        facts = features.prepare(dataset)
        train = Batches.of(dataset, "train", features.cache)
        model = new_model(agreement, member, train, facts)
        self.trainer = Trainer(member.name, agreement, model, train)
        self.learner = Learner(agreement, member, model, dataset, features.cache)
        shared = dict(model.shared.named_parameters())
        # The allow-list: parameters only, so the site's statistics (buffers) are never among them.
        self.exchanged: dict[str, nn.Parameter] = {n: p for n, p in shared.items() if not is_lent(n, member.task)}
        if member.share_decoder:
            own = ((name, p) for name, p in model.named_parameters() if not name.startswith("shared."))
            self.exchanged |= {DECODER_PREFIX + name: parameter for name, parameter in own}
        has_teacher = any(client.task == TEACHING_TASK for client in agreement.clients)
        self._received = self.exchanged | (shared if has_teacher else {})
        self.shapes = {name: tuple(parameter.shape) for name, parameter in self.exchanged.items()}
        self._decoder_start = {name: a for name, a in self._weights().items() if name.startswith(DECODER_PREFIX)}
        self._unsent: Arrays = {}  # what compression has rounded away so far
        self._last_update: Arrays = {}
        self._restore()

    @cached_property
    def overlap_check(self) -> OverlapCheck:
        if self.agreement.privacy.noise:
            raise Refusal(DISAGREES, "The server asked for counts of images, which noise would not cover.")
        return OverlapCheck(self.agreement, self.member.name, self.dataset, self.folder)

    def _weights(self) -> Arrays:
        return {name: parameter.detach().cpu().numpy().copy() for name, parameter in self.exchanged.items()}

    def _unless_noised(self, numbers: dict[str, float | None]) -> dict[str, float]:
        """Counts and scores carry no noise, so a site that adds noise keeps them to itself."""
        return {} if self.agreement.privacy.noise else {k: v for k, v in numbers.items() if v is not None}

    def hello(self) -> Reply:
        backbone = hashlib.sha256(self.learner.cache.extractor.key.encode()).digest()
        numbers: dict[str, float] = {k: int(v) for k, v in asdict(self.learner.model.spec.shape).items()}
        numbers |= {"backbone": int.from_bytes(backbone[:6])}
        return Reply(self._decoder_start, numbers | self._unless_noised({"images": len(self.trainer.batches)}))

    def train(self, number: int, weights: Arrays) -> Reply:
        """Asked for its latest round again, as after a server's restart, the site repeats its answer."""
        done = self.learner.rounds[-1].round if self.learner.rounds else 0
        is_finished = self.folder.result(self.member.name).exists()
        if not max(done, 1) <= number <= self.agreement.rounds or (is_finished and number > done):
            raise Refusal(
                OUT_OF_TURN,
                f"The server asked for round {number}, after round {done} here. For a new run, use a new --out.",
            )
        if number > done:
            self._train(number, weights)
        record = self.learner.rounds[-1]
        return Reply(self._last_update, self._unless_noised({"loss": record.loss, "val": record.val}))

    def _train(self, number: int, weights: Arrays) -> None:
        check_weights(weights, {name: tuple(p.shape) for name, p in self._received.items()})
        with torch.no_grad():
            for name, parameter in self._received.items():
                parameter.copy_(torch.tensor(weights[name]))
        loss = self.trainer.run_round(number)
        update = {name: array - weights[name] for name, array in self._weights().items()}
        self._last_update = self._compress(clip_and_noise(update, self.agreement.privacy))
        record = self.learner.end_round(number, loss)
        record.sent, record.received = (sum(a.nbytes for a in x.values()) for x in (self._last_update, weights))
        self._save()

    def _compress(self, update: Arrays) -> Arrays:
        """Error feedback: what one round's rounding loses is added to the next round's update."""
        precision = self.agreement.strategy.precision
        if precision == "float32":
            return update
        owed = {name: array + self._unsent.get(name, np.float32(0)) for name, array in update.items()}
        sent = compress(owed, precision)
        self._unsent = {name: owed[name] - array for name, array in decompress(sent).items()}
        return sent

    def finish(self) -> Reply:
        if not self.learner.rounds:
            raise Refusal(OUT_OF_TURN, "The run ended before this site had trained.")
        path = self.folder.result(self.member.name)
        result = ClientResult.load(path) if path.exists() else self._last_stage()
        return Reply(numbers=self._unless_noised({**result.test, "best_round": result.best_round}))

    def _last_stage(self) -> ClientResult:
        checkpoint = self.folder.self_critical_checkpoint(self.member.name)
        notes = train_self_critically(self.learner, self.trainer.batches, checkpoint)
        return self.learner.finish(self.folder, [*notes, *self._privacy_notes()])

    def _privacy_notes(self) -> list[str]:
        privacy = self.agreement.privacy
        if not privacy.noise:
            return []
        spent = epsilon(privacy, len(self.learner.rounds))
        return [
            f"{self.member.name}'s updates spent epsilon = {spent:.3g} at delta = {privacy.delta:g}. "
            "The protected unit is its whole data set."
        ]

    def _save(self) -> None:
        parts = {
            "model": weights_of(self.learner.model),
            "optimiser": self.trainer.state(),
            "best": self.learner.best,
            "unsent": self._unsent,
            "update": self._last_update,
        }
        save_checkpoint(self.folder.checkpoint(self.member.name), parts, {"rounds": self.learner.record()})

    def _restore(self) -> None:
        path = self.folder.checkpoint(self.member.name)
        if path.exists():
            parts, record = load_checkpoint(path)
            load_weights_into(self.learner.model, parts["model"])
            self.trainer.load_state(parts["optimiser"])
            self.learner.restore(record["rounds"], parts.get("best", {}))
            self._unsent, self._last_update = parts.get("unsent", {}), parts["update"]
