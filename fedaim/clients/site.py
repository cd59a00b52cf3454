"""One site in a federation: it takes the shared weights, trains, and answers with its update."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import cached_property, partial

import torch
from torch import nn

from fedaim.algorithms import SiteRound, algorithm_of
from fedaim.clients.audit import AuditLog
from fedaim.clients.continuity import Continuity
from fedaim.clients.forgetting import Forgetting
from fedaim.clients.incoming import check_weights
from fedaim.clients.overlap import OverlapCheck, can_check_overlaps
from fedaim.clients.privacy import clip_and_noise, forecast, noise_of, noised, spending
from fedaim.clients.record import open_record, score_warnings, withdrawal_notes
from fedaim.data.samples import Dataset
from fedaim.eval.results import ClientResult
from fedaim.features.batches import Batches
from fedaim.features.extraction import Features
from fedaim.federation.compression import Compressor, only
from fedaim.federation.parts import Parts
from fedaim.federation.protocol import AFRESH, DISAGREES, OUT_OF_TURN, Refusal, Reply, Shapes
from fedaim.models.families import family_of, new_model
from fedaim.settings.member import Member
from fedaim.settings.schema import Agreement
from fedaim.storage.checkpoints import Arrays, Checkpoint, State
from fedaim.storage.origin import SiteOrigin
from fedaim.storage.run_folder import RunFolder
from fedaim.storage.site_record import SiteRecord
from fedaim.training.finishing import FromRecord, finish
from fedaim.training.inheriting import inherit, kept_in_first_round
from fedaim.training.learner import Learner
from fedaim.training.trainer import Trainer


class Site:
    def __init__(
        self, agreement: Agreement, member: Member, dataset: Dataset, features: Features, folder: RunFolder
    ) -> None:
        self.agreement, self.member, self.folder = agreement, member, folder
        self.audit_log = AuditLog(folder.audit_log(member.name))
        # Gives the numbers of its verdict on joining. Only a deployed site that shares that has one.
        self.verdict: Callable[[ClientResult], dict[str, float]] | None = None
        forecast(agreement)  # without an accountant, stop before anything is spent
        self._noise = noise_of(agreement)
        facts = features.prepare(dataset)
        train = Batches.of(dataset, "train", features.cache)
        model = new_model(agreement, member, train, facts)
        if (
            folder.retired
            and folder.checkpoint(member.name).exists()
            and (then := SiteRecord.of(folder, member.name).model)
        ):
            model = family_of(member.entry).rebuild(then, str(folder.record(member.name)))  # with the words that it had
        self.learner = Learner(agreement, member, model, dataset, features)

        parts, shareable = Parts(agreement), model.shareable()
        self.sent = parts.trained_by(member.name, shareable)  # the allow-list
        self.masked = {name for name in self.sent if parts.of(member.name, name) in parts.sent_by(member.name, True)}
        self.received = parts.received_by(member.name, shareable)
        self.start = _arrays(parts.started_by(member.name, shareable))
        self._record = open_record(folder, member.name, dataset, model.description())
        origin = SiteOrigin.load(folder.origin(member.name))
        self._forgetting = Forgetting(member.name, folder, dataset, self._record, origin)
        self._notes, self._kept_at_first = list[str](), set[str]()
        if origin and origin.weights:
            self._forgetting.untrain = partial(self._untrain, model.weights())
            self._notes = inherit(self.learner, origin, parts)
            self._kept_at_first = kept_in_first_round(self.learner, origin, parts)
        self.trainer = Trainer(member.name, agreement, model, train, self.learner.schedule, anchored=self.sent.values())
        self._algorithms = [
            (algorithm_of(agreement, part), [name for name in self.sent if parts.of(member.name, name) == part])
            for part in parts
            if member.name in part.trainers
        ]
        for algorithm, names in self._algorithms:
            algorithm.prepare(model, train)
            if not algorithm.follows_training:  # no update could carry the site's own weights to the server
                self._kept_at_first.difference_update(names)

        self._compressor = Compressor(agreement.strategy.precision)
        self._last_update, self._final = State(), State()
        self._checkpoint = Checkpoint(
            folder.checkpoint(member.name),
            {
                "features": self.learner,
                "model": model,
                "optimiser": self.trainer,
                "best": self.learner.curve,
                "unsent": self._compressor,
                "update": self._last_update,
                "final": self._final,
            },
        )
        self._checkpoint.restore()
        self._last_update.arrays = only(self._last_update.arrays, self.sent)  # an earlier release sent more parts
        adds_noise = agreement.privacy.adds_noise
        self.continuity = Continuity(
            member.name, folder, self.audit_log, origin, self._record, adds_noise, self._forgetting
        )
        self.continuity.check_own_files(self.done)

    def _untrain(self, weights: Arrays) -> None:
        self.learner.model.load_weights(weights)
        self._notes, self._kept_at_first = [], set()

    @property
    def done(self) -> int:
        """The latest round that it has trained."""
        return self.learner.curve.latest_round

    @property
    def is_finished(self) -> bool:
        return self.folder.result(self.member.name).exists()

    @property
    def has_final_average(self) -> bool:
        return bool(self._final.values.get("received"))

    @cached_property
    def overlap_check(self) -> OverlapCheck:
        if self.agreement.privacy.adds_noise:
            raise Refusal(DISAGREES, "The server asked for counts of images, which noise would not cover.")
        return OverlapCheck(self.agreement, self.member.name, self.learner.dataset, self.folder)

    def hello(self, with_start: bool) -> Reply:
        numbers: dict[str, float] = {}
        if shape := self.learner.model.input_shape:
            backbone = hashlib.sha256(self.learner.features.cache.extractor.key.encode()).digest()
            numbers = {k: int(v) for k, v in asdict(shape).items()} | {"backbone": int.from_bytes(backbone[:6])}
        checked = int(self.folder.overlaps.exists()) if can_check_overlaps() else None
        numbers |= self._unless_noised({"images": len(self.trainer.batches), "overlaps_checked": checked})
        numbers |= {AFRESH: 1} if self._record.must_forget else {}
        return Reply(self.start if with_start else {}, numbers)

    def train(self, number: int, weights: Arrays) -> Reply:
        """Asked for its latest round again, as after a server's restart, the site repeats its answer."""
        self._forgetting.check_forgotten()
        is_over = self.is_finished or self.has_final_average
        is_spent = self.sent and not self._last_update.arrays
        if not max(self.done, 1) <= number <= self.agreement.rounds or (is_over and (number > self.done or is_spent)):
            raise Refusal(
                OUT_OF_TURN,
                f"The server asked for round {number}, after round {self.done} here. For a new run, use a new --out.",
            )
        if number > self.done:
            self._train(number, weights)
        record = self.learner.curve.rounds[-1]
        return Reply(self._last_update.arrays, self._unless_noised({"loss": record.loss, "val": record.val}))

    def _train(self, number: int, weights: Arrays) -> None:
        check_weights(weights, shapes_of(self.received))
        with torch.no_grad():
            for name, parameter in self.received.items():
                if self.done or name not in self._kept_at_first:
                    parameter.copy_(torch.tensor(weights[name]))
        loss = self.trainer.run_round(number)
        update = self._contributions(number, weights)
        sent = self._last_update.arrays = self._compressor.compress(clip_and_noise(update, self.agreement.privacy))
        record = self.learner.curve.end_round(number, loss)
        record.sent, record.received = (sum(a.nbytes for a in arrays.values()) for arrays in (sent, weights))
        self._checkpoint.save()

    def _contributions(self, number: int, weights: Arrays) -> Arrays:
        trained = _arrays(self.sent)
        computed: Arrays = {}
        for algorithm, names in self._algorithms:
            local = SiteRound(number, {name: weights[name] for name in names}, {name: trained[name] for name in names})
            own = algorithm.contribution(local)
            if self.agreement.privacy.epsilon:
                assert algorithm.group_bound, "no other part is shared under privacy.epsilon"
                own = noised(own, self._noise.in_message * algorithm.group_bound)
            computed |= own
        # In the model's order. The outgoing filter stops any tensor that is not the model's.
        return {name: computed[name] for name in self.sent} | computed

    def finish(self, final_average: Arrays) -> Reply:
        """The average is stored first: from then on the site needs no server."""
        if not self.done and self.agreement.strategy.fraction == 1:  # else it may have had no turn
            raise Refusal(OUT_OF_TURN, "The run ended before this site had trained.")
        if self._final.values.get("awaited") or not (self.has_final_average or self.is_finished):
            check_weights(final_average, shapes_of(self.received))
            self.folder.forget_result(self.member.name)  # one that was made without the average
            self._final.restore(State(final_average, {"received": True}))
            self._checkpoint.save()
        result = self.finish_at_home()
        verdict = self.verdict(result) if self.verdict else {}
        return Reply(numbers=self._unless_noised({**result.test, **verdict, "best_round": result.best_round}))

    def finish_at_home(self) -> ClientResult:
        if self.is_finished:
            return ClientResult.load(self.folder.result(self.member.name))
        name, dataset, record = self.member.name, self.learner.dataset, self._record
        has_groups = all(sample.group for sample in self.trainer.batches.samples)
        spent, notes = spending(name, self.agreement, len(self.learner.curve.rounds), record, has_groups)
        notes += [*withdrawal_notes(name, dataset, record), *self._notes]
        recorded = FromRecord(spent, record.runs, score_warnings(self.folder, name, dataset, record))
        if not self.has_final_average:
            self._final.values["awaited"] = True
            self._checkpoint.save()
            notes.append(
                f"{self.member.name} finished without the federation's final average, as the server was away. "
                "Run the same command when it is back, to finish with it."
            )
        self.learner.final_average = self._final.arrays
        result = finish(self.learner, self.trainer.batches, self.folder, notes, recorded)
        if self.has_final_average:
            self._keep_only_the_weights()
        self._checkpoint.drop_spare()
        return result

    def _keep_only_the_weights(self) -> None:
        """No round can follow, so the optimiser and the last update are of no more use."""
        self.learner.take_final_average()
        self.trainer.optimiser.state.clear()
        self._final.arrays, self._last_update.arrays = {}, {}
        self._compressor.restore(State())
        self._checkpoint.save(beside_model=True)

    def _unless_noised(self, numbers: dict[str, float | None]) -> dict[str, float]:
        """Counts and scores carry no noise, so a site that adds noise keeps them to itself."""
        return {} if self.agreement.privacy.adds_noise else {k: v for k, v in numbers.items() if v is not None}


def shapes_of(parameters: Mapping[str, nn.Parameter]) -> Shapes:
    return {name: tuple(parameter.shape) for name, parameter in parameters.items()}


def _arrays(parameters: Mapping[str, nn.Parameter]) -> Arrays:
    return {name: parameter.detach().cpu().numpy().copy() for name, parameter in parameters.items()}
