"""Notices that a federation's samples are long clips, for which the decoder `motion` is made."""

from collections.abc import Mapping
from statistics import median_low

from fedaim.data.samples import Dataset
from fedaim.machine.terminal import log
from fedaim.settings.catalog import DECODERS, FOR_CLIPS
from fedaim.settings.derived import with_values
from fedaim.settings.schema import Federation


def with_motion(federation: Federation, datasets: Mapping[str, Dataset]) -> Federation | None:
    """The same with `motion`, if most samples of every site have more frames than are used, and nothing forbids it."""
    for client in federation.clients:
        dataset = datasets[client.name]
        usual = median_low(dataset.lengths.get(image, 1) for image in dataset.images("train"))
        is_open = client.task in DECODERS[FOR_CLIPS].tasks and "decoder" not in client.model_fields_set
        if usual <= federation.features.frames or client.share_decoder or not is_open:
            return None
    if federation.privacy.epsilon:
        return None
    changes = {f"clients.{place}.decoder": FOR_CLIPS for place in range(len(federation.clients))}
    if "encoder" not in federation.model.model_fields_set:
        changes["model.encoder"] = "mamba-nd"
    return with_values(federation, changes)


def suited_to_clips(federation: Federation, datasets: Mapping[str, Dataset]) -> Federation:
    """For a new run. On pixels there is no pretrained backbone to lose, so `motion` is then the default."""
    is_open = federation.features.backbone == "pixels" and "frames" not in federation.features.model_fields_set
    if not (is_open and (chosen := with_motion(federation, datasets))):
        return federation
    log.info(
        'The samples are clips on pixels, so decoder = "%s" and model.encoder = "%s".', FOR_CLIPS, chosen.model.encoder
    )
    return chosen
