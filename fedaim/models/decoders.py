"""Every decoder by its name in the settings, and the site model that goes around it."""

import pkgutil

from torch import nn

from fedaim.aimnet.shared import SharedEncoder
from fedaim.errors import FedaimError
from fedaim.models.captioning.captioner import Captioner, SpatialDecoder
from fedaim.models.captioning.language_model import LanguageModelCaptioner
from fedaim.models.captioning.nbt import NbtDecoder
from fedaim.models.captioning.pointing import PointingCaptioner
from fedaim.models.captioning.transformer import TransformerCaptioner, TransformerDecoder
from fedaim.models.on_aimnet import AimNetModel
from fedaim.models.spec import ModelSpec
from fedaim.models.vqa.ban import BanDecoder
from fedaim.models.vqa.butd import ButdDecoder
from fedaim.models.vqa.classifying import ClassifyingAnswerer
from fedaim.settings.base import Task
from fedaim.settings.catalog import is_own_decoder

BUILT_IN: dict[str, type[nn.Module]] = {
    "spatial": SpatialDecoder,
    "nbt": NbtDecoder,
    "transformer": TransformerDecoder,
    "butd": ButdDecoder,
    "ban": BanDecoder,
}


def model_for(spec: ModelSpec, shared: SharedEncoder) -> AimNetModel:
    """This imports a user's own decoder, so `spec.decoder` must come from the user."""
    if spec.language_model:
        return LanguageModelCaptioner(spec, shared)
    decoder = decoder_class(spec.decoder, spec.task)(spec.settings)
    if isinstance(decoder, NbtDecoder):
        return PointingCaptioner(spec, shared, decoder)
    if isinstance(decoder, TransformerDecoder):
        return TransformerCaptioner(spec, shared, decoder)
    if isinstance(decoder, BanDecoder) and spec.labels is not None:
        decoder.add_counting()
    return (Captioner if spec.task == "captioning" else ClassifyingAnswerer)(spec, shared, decoder)


def decoder_class(name: str, task: Task) -> type[nn.Module]:
    if not is_own_decoder(name):
        return BUILT_IN[name]
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise FedaimError(
            f"decoder '{name}': cannot be imported ({error}). Install its module, or add its folder to PYTHONPATH."
        ) from None
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise FedaimError(f"decoder '{name}': is not a subclass of torch.nn.Module. Name the decoder's class.")
    if task == "captioning" and not hasattr(found, "prepare"):
        raise FedaimError(f"decoder '{name}': has no method `prepare`. Add it, as docs/decoders.md shows.")
    return found
