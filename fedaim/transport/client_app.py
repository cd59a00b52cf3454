"""The Flower ClientApp, the same in one process and deployed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from fedaim.clients.audit import describe
from fedaim.clients.continuity import Progress
from fedaim.clients.outgoing import OutgoingFilter
from fedaim.clients.site import Site, shapes_of
from fedaim.federation import protocol
from fedaim.federation.protocol import ARRAYS, BAD_WEIGHTS, CONFIG, DISAGREES, FAILED, NUMBERS, REASONS, Refusal, Reply
from fedaim.machine.terminal import log
from fedaim.storage.checkpoints import Arrays
from fedaim.storage.lineage import Past
from fedaim.transport.masking import asks_for_masks, masking_mod, to_be_masked


def build_client_app(site: Site, on_failure: Callable[[Exception], None]) -> ClientApp:
    """The server learns of a failure only as a fixed code; `on_failure` gets the exception, at the site."""
    agreed = protocol.fingerprint(site.agreement)
    outgoing = OutgoingFilter(site.agreement, site.member, shapes_of(site.sent), site.start)

    def gate(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        try:
            reply = call_next(message, context)
        except Exception as error:
            on_failure(error)
            code = error.code if isinstance(error, Refusal) else FAILED
            reply = Message(Error(code, REASONS[code]), reply_to=message)
        site.audit_log.append(_audit_entry(message, reply))
        return reply

    def handler(
        kind: str, answer: Callable[[Arrays, Any], Reply], pack: Callable[[Reply, Any], RecordDict] = _content
    ) -> ClientAppCallable:
        def handle(message: Message, context: Context) -> Message:
            config = message.content.config_records.get(CONFIG, ConfigRecord())
            if config.get("agreement") != agreed:
                raise Refusal(DISAGREES, "The server's settings differ from those in this site's kit.")
            if kind in (protocol.HELLO, protocol.TRAIN, protocol.FINISH):
                site.continuity.check_against(_progress(config), site.done)
            reply = outgoing.check(kind, answer(_arrays(message), config))
            return Message(pack(reply, config), reply_to=message)

        return handle

    app, names = ClientApp(mods=[gate]), [member.name for member in site.agreement.clients]
    queries: dict[str, Callable[[Arrays, Any], Reply]] = {
        protocol.HELLO: lambda arrays, config: site.hello(bool(config.get("start"))),
        protocol.WHO: lambda arrays, config: Reply(numbers={protocol.PLACE: names.index(site.member.name)}),
        protocol.NOTICE: lambda arrays, config: _heed(_count(config, "notice")),
        protocol.OVERLAP_ASK: lambda arrays, config: site.overlap_check.ask(),
        protocol.OVERLAP_ANSWER: lambda arrays, config: site.overlap_check.answer(arrays),
        protocol.OVERLAP_COUNT: lambda arrays, config: site.overlap_check.count(arrays),
    }
    for kind, answer in queries.items():
        app.query(kind.removeprefix("query."))(handler(kind, answer))

    def update(masked: bool, weights: Arrays, config: Any) -> Reply:
        """The tensors that travel this way. The numbers go once, with the masked ones if there are any."""
        whole = site.train(_count(config, "round"), weights)
        arrays = {name: array for name, array in whole.arrays.items() if (name in site.masked) == masked}
        return Reply(arrays, whole.numbers if masked or not site.masked else {})

    @app.train()
    def train(message: Message, context: Context) -> Message:
        """The site's own terms say which tensors are masked, whatever the server asks for."""
        if site.masked and (asks_for_masks(message) or site.masked == site.sent.keys()):
            return masking_mod(message, context, handler(protocol.TRAIN, partial(update, True), to_be_masked))
        return handler(protocol.TRAIN, partial(update, False))(message, context)

    app.evaluate()(handler(protocol.FINISH, lambda weights, config: site.finish(weights)))
    return app


def _count(config: ConfigRecord, key: str) -> int:
    value = config.get(key)
    if type(value) is not int or value < 0:
        raise Refusal(DISAGREES, f"The server's request lacks a whole number for '{key}'. Tell whoever runs it.")
    return value


def _progress(config: ConfigRecord) -> Progress:
    past = None
    if "was_member" in config:  # the run goes on from another
        told = {key: _count(config, f"past_{key}") for key in vars(Past()) if f"past_{key}" in config}
        updates = told.get("updates", int(bool(config["was_member"])))
        fresh = told.get("fresh_starts", 0), bool(told.get("is_afresh"))
        past = Past(updates, told.get("runs_at_most", 0), bool(told.get("from_file")), *fresh)
    return Progress(_count(config, "completed"), _count(config, "counted"), past)


def _heed(notice: int) -> Reply:
    if notice == protocol.OTHER_FEATURES:
        raise Refusal(DISAGREES, protocol.NOTICES[notice])
    log.warning("%s", protocol.NOTICES.get(notice, f"The server sent notice {notice}, which is unknown here."))
    return Reply()


def _arrays(message: Message) -> Arrays:
    try:
        return {name: np.asarray(array.numpy()) for name, array in message.content.array_records[ARRAYS].items()}
    except Exception:  # NumPy raises many kinds on a forged header; it never unpickles here
        raise Refusal(BAD_WEIGHTS, "The server sent a tensor that cannot be read. Tell whoever runs it.") from None


def _content(reply: Reply, config: Any) -> RecordDict:
    arrays = ArrayRecord({name: Array(array) for name, array in reply.arrays.items()})
    return RecordDict({ARRAYS: arrays, NUMBERS: MetricRecord(dict(reply.numbers))})


def _audit_entry(request: Message, reply: Message) -> dict[str, Any]:
    """Names, shapes, sizes, hashes and numbers of the reply as it leaves, after any masking."""
    number = request.content.config_records.get(CONFIG, ConfigRecord()).get("round") if request.has_content() else None
    entry: dict[str, Any] = {"type": request.metadata.message_type, "round": number if type(number) is int else None}
    if reply.has_error():
        return {**entry, "error": reply.error.code}
    content = reply.content
    entry["tensors"] = {
        name: describe(array.data, shape=list(array.shape), dtype=array.dtype)
        for record in content.array_records.values()
        for name, array in record.items()
    }
    # With secure aggregation, a round's numbers travel unmasked in a record of Flower's.
    records: list[Any] = [*content.metric_records.values(), content.config_records.get("fitres.metrics", {})]
    entry["numbers"] = {name: value for record in records for name, value in record.items()}
    entry["masking"] = {
        name: describe(protocol.as_bytes(value))
        for record in content.config_records.values()
        for name, value in record.items()
    }
    entry["bytes"] = sum(part["bytes"] for kind in ("tensors", "masking") for part in entry[kind].values())
    return entry
