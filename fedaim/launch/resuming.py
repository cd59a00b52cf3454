"""A run keeps the settings that it began with, whatever the defaults have become."""

from fedaim.data.dataset import History
from fedaim.machine.terminal import log
from fedaim.settings.derived import with_values
from fedaim.settings.schema import Federation
from fedaim.settings.stored import earlier_of, flattened, left_out
from fedaim.storage.run_folder import RunFolder

_NOT_STORED = ("faults.", "meteor")  # these do not shape training


def defaults_in(federation: Federation) -> list[str]:
    return [key for key, _, _ in left_out(federation)]


def histories_in(folder: RunFolder) -> dict[str, History]:
    """By client: which data the run began with, so that it is read now as it was then."""
    return {name: History(content_id) for name, content_id in (folder.description() or {}).get("data", {}).items()}


def as_begun(federation: Federation, folder: RunFolder) -> Federation:
    """A setting that the file leaves out, and left out then, gets the value that it had then."""
    if not (run := folder.description()):
        return federation
    then, were_defaults, kept = flattened(run.get("settings", {})), set(run["defaults"]), {}
    for key, field, default in left_out(federation):
        if key in then:
            value = then[key] if key in were_defaults else default
        elif (earlier := earlier_of(field)) and not key.startswith(_NOT_STORED):
            value = earlier.value
        else:
            continue
        if value != default:
            kept[key] = value
    if kept:
        listed = ", ".join(f"{key} = {value!r}" for key, value in kept.items())
        log.info("%s keeps the settings that it began with, though the defaults have changed: %s", folder.root, listed)
    return with_values(federation, kept)
