"""The round loop."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from safetensors.numpy import save

from fedaim.algorithms import algorithm_of
from fedaim.errors import FedaimError
from fedaim.federation.compression import wire_layout
from fedaim.federation.parts import Part, Parts, masking_of
from fedaim.federation.protocol import FINISH, TRAIN, TRAIN_NUMBERS, VERDICT_NUMBERS, Reply
from fedaim.machine.terminal import log
from fedaim.server import replies
from fedaim.server.aggregation import Combine, Gathered, shares
from fedaim.server.link import Link, Request
from fedaim.server.outcome import Outcome, RoundFailed
from fedaim.server.replies import Received
from fedaim.server.roster import Roster
from fedaim.server.sampling import Sampler
from fedaim.server.secure import secure_mean
from fedaim.server.state import ORIGIN, ServerState
from fedaim.settings.catalog import final_numbers, main_metric
from fedaim.settings.schema import MANY_SITES, Agreement
from fedaim.storage.activity import ActivityFile
from fedaim.storage.checkpoints import Arrays
from fedaim.storage.files import write_atomically
from fedaim.storage.formats import SHARED_WEIGHTS
from fedaim.storage.origin import SharedOrigin

WEIGHTS = "aimnet.safetensors"
RETRY_SECONDS = 2
OnRound = Callable[[int, dict[str, dict[str, float]]], object]  # gets the round, and each site's numbers in it


class Coordinator:
    def __init__(
        self,
        agreement: Agreement,
        link: Link,
        folder: Path,
        deployed: bool,
        activity: ActivityFile,
        combine_for: Callable[[Agreement, Part], Combine],
        on_round: OnRound | None = None,
    ) -> None:
        self.agreement, self.link, self.folder, self.deployed = agreement, link, folder, deployed
        self.activity, self.on_round = activity, on_round
        # The overlap check sends counts, which a site that adds noise keeps to itself.
        self.checks_overlaps = deployed and not agreement.privacy.adds_noise
        self.members = {member.name: member for member in agreement.clients if member.name in link.sites}
        self.parts, self.state = Parts(agreement), ServerState()
        self.algorithms = {part.group: algorithm_of(agreement, part) for part in self.parts}
        self.strategies = {part.group: combine_for(agreement, part) for part in self.parts}
        self.sampler = Sampler(agreement, self.parts)
        self.checkpoint = self.state.checkpoint(folder)
        self.checkpoint.restore()
        for group, weights in self.state.weights.items():  # a run of an earlier release has parts that are gone
            sites = part.trainers if (part := self.parts.in_group(group)) else ()
            self.state.weights[group] = {k: a for k, a in weights.items() if any(self.parts.of(s, k) for s in sites)}
        if origin := SharedOrigin.load(folder / ORIGIN):
            self.state.go_on_from(origin, folder / ORIGIN, agreement, self.parts)
        self.roster = Roster(agreement, self.parts, link, self.state)
        self.roster.tells_of_joining = deployed or len(self.members) <= MANY_SITES

    def run(self) -> None:
        if self.state.round < self.agreement.rounds:
            if len(self.members) > 1:
                log.info("%s", masking_of(self.agreement))
            self._tell_of_sampling()
            self.activity.pause("waiting for the sites to connect")
            self.link.wait_for(self.members, self.agreement.faults.wait)
        shown = None
        while self.state.round < self.agreement.rounds:
            try:
                self._round(self.state.round + 1)
            except RoundFailed as reason:
                failure = f"Round {self.state.round + 1} cannot go on: {reason}."
                if not self.deployed:
                    raise FedaimError(failure) from None
                self.activity.pause(f"waiting, as round {self.state.round + 1} cannot go on: {reason}")
                if failure != shown:
                    log.info("%s It waits until that changes.", shown := failure)
                time.sleep(RETRY_SECONDS)
        self._finish()

    def _tell_of_sampling(self) -> None:
        if self.agreement.strategy.fraction < 1:
            log.info("%d of %d sites train in each round.", self.sampler.size, len(self.agreement.clients))
        if (needed := self.sampler.rounds_for_all) > self.agreement.rounds:
            log.warning(
                "Some sites will never train, and be tested with only what the others share: it takes %d rounds for "
                "all to have a turn. Raise rounds or strategy.fraction.",
                needed,
            )

    def _round(self, number: int) -> None:
        present = self.roster.present()
        if len(present) < self.link.quorum:
            raise RoundFailed(self.roster.too_few([member.name for member in present]))
        if self.checks_overlaps:
            self.roster.check_overlaps(present)

        self.activity.begin_round(f"training round {number}")
        chosen = self.sampler.chosen(number, {member.name for member in present})
        names, quorum = [member.name for member in present if member.name in chosen], self.link.quorum
        if len(names) < len(present):
            quorum = math.ceil(round(self.agreement.faults.quorum * len(names), 6))
        masking = [name for name in names if self.parts.sent_by(name, masked=True)]
        # A site with parts of both kinds is asked twice, and trains once.
        in_the_open = [name for name in names if name not in masking or self.parts.sent_by(name, masked=False)]
        outcome = self._in_the_open(self._with_weights(in_the_open, round=number))
        if masking:
            requests, others = self._with_weights(masking, round=number), len(outcome.numbers.keys() - set(masking))
            masked = secure_mean(self.link, self.agreement, self.parts, self.state, requests, others, quorum)
            outcome = Outcome(outcome.groups | masked.groups, outcome.numbers | masked.numbers)
        if len(outcome.numbers) < quorum:
            asked = names if len(names) < len(present) else None
            raise RoundFailed(self.roster.too_few(list(outcome.numbers), asked, quorum))

        self._apply(number, outcome)
        self.state.round = number
        self._record(outcome.numbers)
        self.checkpoint.save()
        self.activity.end_round()
        log.info("Round %d/%d  %s", number, self.agreement.rounds, self._progress(outcome.numbers))
        if self.on_round:
            self.on_round(number, outcome.numbers)

    def _with_weights(self, names: Sequence[str], **config: int) -> dict[str, Request]:
        """A request for each site. Sites that receive the same parts share one copy of them."""
        weights: dict[tuple[bool, ...], Arrays] = {}
        requests = {}
        for name in names:
            if (kind := tuple(name in part.receivers for part in self.parts)) not in weights:
                weights[kind] = self.state.weights_for(name, self.parts)
            requests[name] = Request(weights[kind], self.state.progress_of(name) | config)
        return requests

    def _trained_by(self, name: str) -> Arrays:
        return self.parts.trained_by(name, self.state.weights_for(name, self.parts))

    def _in_the_open(self, requests: dict[str, Request]) -> Outcome:
        strategy = self.agreement.strategy

        def read(name: str, message: Received) -> Reply:
            visible = self.parts.sent_by(name, masked=False)
            shapes = {key: a.shape for key, a in self._trained_by(name).items() if self.parts.of(name, key) in visible}
            update = replies.read_update(message, wire_layout(shapes, strategy.precision))
            return Reply(update, replies.read_numbers(message, TRAIN_NUMBERS))

        answers = self.link.ask(TRAIN, requests, read)
        groups = {}
        for group in self.state.weights:
            part = self.parts.in_group(group)
            if part and not part.is_masked and (team := [self.members[n] for n in answers if n in part.trainers]):
                sites = [member.name for member in team]
                updates, images = [answers[site].arrays for site in sites], sum(self.state.images[s] for s in sites)
                portions = shares(team, self.state.images, strategy.weighting)
                groups[group] = Gathered(updates, portions, images, sites)
        return Outcome(groups, {name: answer.numbers for name, answer in answers.items()})

    def _apply(self, number: int, outcome: Outcome) -> None:
        weights, moments = self.state.weights, self.state.moments
        losses = {name: numbers["loss"] for name, numbers in outcome.numbers.items() if "loss" in numbers}
        for group, updates in outcome.groups.items():
            gathered = replace(updates, losses=losses)
            mean = self.strategies[group](number, weights[group], gathered, moments.setdefault(f"{group}:strategy", {}))
            weights[group] = self.algorithms[group].step(weights[group], mean, moments.setdefault(group, {}))

    def _record(self, numbers: dict[str, dict[str, float]]) -> None:
        width = {"float32": 4, "float16": 2, "int8": 1}[self.agreement.strategy.precision]
        for name, values in numbers.items():
            received = sum(array.nbytes for array in self.state.weights_for(name, self.parts).values())
            sent = width * sum(array.size for array in self._trained_by(name).values())
            record = {"round": self.state.round, "received": received, "sent": sent, **values}
            self.state.rounds.setdefault(name, []).append(record)

    def _progress(self, numbers: dict[str, dict[str, float]]) -> str:
        if len(numbers) > MANY_SITES:
            return f"{len(numbers)} of {len(self.members)} sites"
        return "  ".join(
            name
            + (f": loss {values['loss']:.2f}" if "loss" in values else "")
            + (f", {main_metric(self.members[name].task)} {values['val']:.1f}" if "val" in values else "")
            for name, values in numbers.items()
        )

    def _finish(self) -> None:
        """Send the final average and collect the scores. A site that drops out meanwhile is waited for."""
        state = self.state
        write_atomically(self.folder / WEIGHTS, save(state.flat_weights(), {"format": str(SHARED_WEIGHTS.version)}))
        self.activity.pause("collecting the sites' final scores")
        answered: set[str] = set()

        def keep(name: str, message: Received) -> None:
            if message.error is None:
                answered.add(name)
            state.results[name] = replies.read_numbers(message, (*final_numbers(), *VERDICT_NUMBERS))
            if self.deployed:
                self.checkpoint.save()

        # In one process it costs nothing to ask again, and a site may have lost its result.
        due = [name for name in self.members if name not in state.results or not self.deployed]
        asked_in: dict[str, str] = {}
        patience = self.agreement.faults.wait if self.deployed else 0  # in one process, no site comes back
        while returned := self.link.wait_for_any(due, asked_in, patience):
            asked_in |= returned
            self.link.ask(FINISH, self._with_weights(list(returned)), keep)
            due = [name for name in due if name not in answered]
        self.checkpoint.save()
        self.checkpoint.drop_spare()
