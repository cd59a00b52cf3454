"""A deployed site's own file: where its data is. Nothing in it comes from the server or goes there."""

from pathlib import Path

from fedaim.config import Agreement, DataSettings, Location
from fedaim.config_file import check_settings, read_toml
from fedaim.errors import FedaimError
from fedaim.launch.kits import Kit


class SiteSettings(DataSettings):
    name: str | None = None
    decoder: str | None = None
    backbone: Location | None = None  # where this site keeps the backbone, if the agreed one is a local folder


def load_site(kit: Kit, path: Path) -> tuple[Agreement, SiteSettings]:
    """The agreement with this site's paths in it, and the site's settings."""
    table = read_toml(path)
    if not any(key.lower() == "task" for key in table):
        table["task"] = kit.member.task
    site = check_settings(SiteSettings, table, str(path), path.absolute().parent)
    # These three may stay in a file cut from a federation's, as long as they say what the kit says.
    for key in ("name", "task", "decoder"):
        if getattr(site, key) not in (None, agreed := getattr(kit.member, key)):
            raise FedaimError(f"{path}: {key} is '{getattr(site, key)}', but the kit has '{agreed}'. Check both.")
    if site.backbone is None:
        return kit.agreement, site
    if not Path(kit.agreement.features.backbone).is_absolute():
        raise FedaimError(f"{path}: the agreed backbone is {kit.agreement.features.backbone}. Remove `backbone`.")
    features = kit.agreement.features.model_copy(update={"backbone": str(site.backbone)})
    return kit.agreement.model_copy(update={"features": features}), site
