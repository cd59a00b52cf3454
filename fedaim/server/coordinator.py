"""The round loop."""

import time
from collections.abc import Sequence
from pathlib import Path

from flwr.app import Message, RecordDict
from safetensors.numpy import save

from fedaim.errors import FedaimError
from fedaim.eval.scores import FINAL_NUMBERS, MAIN_METRIC
from fedaim.federation.compression import wire_layout
from fedaim.federation.protocol import (
    DECODER_PREFIX,
    FINISH,
    HELLO,
    HELLO_NUMBERS,
    TRAIN,
    TRAIN_NUMBERS,
    Reply,
    group_of,
    groups_of,
)
from fedaim.machine.terminal import log
from fedaim.server import replies
from fedaim.server.aggregation import aggregate, outer_step, shares
from fedaim.server.link import Link, as_record
from fedaim.server.overlap import private_overlaps
from fedaim.server.replies import BadReply
from fedaim.server.secure import secure_mean
from fedaim.server.state import ServerState
from fedaim.settings.member import Member
from fedaim.settings.schema import Agreement
from fedaim.storage.checkpoints import Arrays
from fedaim.storage.files import write_atomically

CHECKPOINT, WEIGHTS = "checkpoint.safetensors", "aimnet.safetensors"
RETRY_SECONDS = 2
# Each group's mean update, and the numbers of the sites that are in it.
Outcome = tuple[dict[str, Arrays], dict[str, dict[str, float]]]


class Coordinator:
    def __init__(self, agreement: Agreement, link: Link, folder: Path) -> None:
        self.agreement, self.link, self.folder = agreement, link, folder
        self.members = {member.name: member for member in agreement.clients}
        self.state = ServerState.load(folder / CHECKPOINT)

    def run(self, deployed: bool) -> None:
        state = self.state
        # The overlap check sends counts, which a site that adds noise keeps to itself.
        check_overlaps = deployed and not self.agreement.privacy.noise
        if state.round < self.agreement.rounds:
            self.link.wait_for(self.members, self.agreement.faults.wait)
        short_of = None
        while state.round < self.agreement.rounds:
            present = self._greet()
            if len(present) >= self.link.quorum and check_overlaps and state.overlaps is None:
                state.overlaps = private_overlaps(self.link, self.agreement, present)
            if len(present) < self.link.quorum or not self._round(present):
                if not deployed:
                    raise FedaimError(
                        f"Round {state.round + 1}: too few replies could be used. See the warnings above."
                    )
                if short_of != (short_of := (state.round, len(present))):
                    log.info("Round %d waits until %d sites take part.", state.round + 1, self.link.quorum)
                time.sleep(RETRY_SECONDS)
        self._finish()

    def _greet(self) -> list[Member]:
        """Enrol newcomers, and return the enrolled sites that are online."""
        online = self.link.sessions()
        newcomers = {name: self.link.content() for name in online if name not in self.state.images}
        for name in self.link.ask(HELLO, newcomers, self._enrol):
            log.info("%s has joined.", name)
        return [self.members[name] for name in online if name in self.state.images]

    def _enrol(self, name: str, message: Message) -> None:
        state, member = self.state, self.members[name]
        numbers = {key: int(value) for key, value in replies.read_numbers(message, HELLO_NUMBERS).items()}
        decoder = replies.check_values(replies.read_arrays(message))
        images = numbers.pop("images", 1)
        if not 1 <= images <= replies.MAX_IMAGES:
            raise BadReply(f"claims {images:,} training images")
        if not state.extractor:
            replies.check_extractor(numbers, self.agreement.features.grid)
        elif numbers != state.extractor:
            raise BadReply("has other backbone weights or concept words than the sites before it")
        if bool(decoder) != member.share_decoder or not all(map(replies.is_decoder_name, decoder)):
            raise BadReply("sent other tensors than the agreed ones")
        if not state.extractor:
            state.extractor = numbers
            state.start_weights(self.agreement)
        if decoder:
            state.weights.setdefault(group_of(DECODER_PREFIX, member), decoder)
        state.images[name] = images

    def _round(self, present: Sequence[Member]) -> bool:
        state, number = self.state, self.state.round + 1
        # Sites in the same groups get the same weights, so those are encoded once.
        examples = {tuple(groups_of(member)): member for member in present}
        records = {groups: as_record(state.weights_for(member)) for groups, member in examples.items()}
        requests = {m.name: self.link.content(records[tuple(groups_of(m))], round=number) for m in present}
        if self.agreement.privacy.secure_aggregation:
            updates, numbers = secure_mean(self.link, self.agreement, state, requests)
        else:
            updates, numbers = self._open_mean(requests)
        if len(numbers) < self.link.quorum:
            return False
        for group, update in updates.items():
            # Weights that one site has to itself go on exactly as it trained them.
            if sum(group in groups_of(member) for member in self.members.values()) > 1:
                update = outer_step(update, state.moments.setdefault(group, {}), self.agreement.strategy)
            state.weights[group] = {name: array + update[name] for name, array in state.weights[group].items()}
        state.round = number
        self._record(numbers)
        state.save(self.folder / CHECKPOINT)
        log.info("Round %d/%d  %s", number, self.agreement.rounds, self._progress(numbers))
        return True

    def _open_mean(self, requests: dict[str, RecordDict]) -> Outcome:
        state, strategy = self.state, self.agreement.strategy

        def read(name: str, message: Message) -> Reply:
            shapes = {key: array.shape for key, array in state.trained_by(self.members[name]).items()}
            update = replies.read_update(message, wire_layout(shapes, strategy.precision))
            return Reply(update, replies.read_numbers(message, TRAIN_NUMBERS))

        answers = self.link.ask(TRAIN, requests, read)
        means = {}
        for group, weights in state.weights.items():
            if members := [self.members[name] for name in answers if group in groups_of(self.members[name])]:
                updates = [answers[member.name].arrays for member in members]
                parts = shares(members, state.images, strategy.weighting)
                means[group] = aggregate(updates, parts, list(weights), strategy)
        return means, {name: answer.numbers for name, answer in answers.items()}

    def _record(self, numbers: dict[str, dict[str, float]]) -> None:
        width = {"float32": 4, "float16": 2, "int8": 1}[self.agreement.strategy.precision]
        for name, values in numbers.items():
            received = sum(array.nbytes for array in self.state.weights_for(self.members[name]).values())
            sent = width * sum(array.size for array in self.state.trained_by(self.members[name]).values())
            record = {"round": self.state.round, "received": received, "sent": sent, **values}
            self.state.rounds.setdefault(name, []).append(record)

    def _progress(self, numbers: dict[str, dict[str, float]]) -> str:
        if len(numbers) > 6:
            return f"{len(numbers)} of {len(self.members)} sites"
        return "  ".join(
            name
            + (f": loss {values['loss']:.2f}" if "loss" in values else "")
            + (f", {MAIN_METRIC[self.members[name].task]} {values['val']:.1f}" if "val" in values else "")
            for name, values in numbers.items()
        )

    def _finish(self) -> None:
        state = self.state
        flat = {f"{group}/{name}": a for group, arrays in state.weights.items() for name, a in arrays.items()}
        write_atomically(self.folder / WEIGHTS, save(flat, {"format": "1"}))
        unfinished = [name for name in self.members if name not in state.results]
        self.link.wait_for(unfinished, self.agreement.faults.wait)

        def keep(name: str, message: Message) -> None:
            state.results[name] = replies.read_numbers(message, FINAL_NUMBERS)
            state.save(self.folder / CHECKPOINT)

        self.link.ask(FINISH, {name: self.link.content() for name in unfinished}, keep)
