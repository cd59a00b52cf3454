"""A deployed site's own file: where its data is. Nothing in it comes from the server or goes there."""

from pathlib import Path
from typing import NamedTuple

from fedaim.errors import FedaimError
from fedaim.launch.deploy.kits import Kit
from fedaim.settings.base import Location, ModelName
from fedaim.settings.catalog import is_own_decoder
from fedaim.settings.data import DataSettings
from fedaim.settings.derived import with_models_at
from fedaim.settings.file import check_settings, read_toml
from fedaim.settings.member import DecoderName, Member
from fedaim.settings.schema import Agreement


class SiteSettings(DataSettings):
    name: str | None = None
    decoder: DecoderName | None = None
    language_model: ModelName | None = None
    backbone: Location | None = None  # where this site keeps the backbone, if the agreed one is a local folder
    text_encoder: Location | None = None  # likewise


class LocalSite(NamedTuple):
    agreement: Agreement  # with this site's paths in it
    member: Member  # with this site's own decoder, if it has one
    data: SiteSettings


def load_site(kit: Kit, path: Path) -> LocalSite:
    table = read_toml(path)
    if not any(key.lower() == "task" for key in table):
        table["task"] = kit.member.task
    site = check_settings(SiteSettings, table, str(path), path.absolute().parent)
    member = _member(kit, site, path)
    # These three may stay in a file cut from a federation's, as long as they say what the kit says.
    for key in ("name", "task", "decoder"):
        if getattr(site, key) not in (None, agreed := getattr(member, key)):
            raise FedaimError(f"{path}: {key} is '{getattr(site, key)}', but the kit has '{agreed}'. Check both.")
    features = kit.agreement.features
    agreed_models = {"backbone": features.backbone, "text_encoder": features.text_encoder_name}
    folders = {key: folder for key in agreed_models if (folder := getattr(site, key))}
    for key in (key for key in folders if not Path(agreed_models[key]).is_absolute()):
        raise FedaimError(f"{path}: the agreed {key} is {agreed_models[key]}. Remove `{key}`.")
    return LocalSite(with_models_at(kit.agreement, folders) if folders else kit.agreement, member, site)


def _member(kit: Kit, site: SiteSettings, path: Path) -> Member:
    """Only the site's own file can name code to import: a kit comes from elsewhere."""
    member = kit.member.model_dump()
    if site.decoder and is_own_decoder(site.decoder):
        member |= {"decoder": site.decoder, "language_model": None, "tuning": None}
    elif is_own_decoder(kit.member.decoder):
        raise FedaimError(
            f"{path}: the kit names the class '{kit.member.decoder}', and only this file can have code imported. "
            "If you trust it, set `decoder` to that name here."
        )
    if site.language_model:
        member["language_model"] = site.language_model
    return check_settings(Member, member, str(path))
