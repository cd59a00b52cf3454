"""Finds the settings that a file names, but that have no effect beside its other settings."""

from collections import Counter
from collections.abc import Iterator

from fedaim.settings.schema import Agreement


def idle_settings(agreement: Agreement) -> Iterator[str]:
    for key, reason in _idle_if_set(agreement):
        table, _, name = key.partition(".")
        settings = getattr(agreement, table)
        if name in settings.model_fields_set and getattr(settings, name) not in (False, None):
            yield f"{key} has no effect {reason}."
    strategy = agreement.strategy
    sites = max(1, round(strategy.fraction * len(agreement.clients)))  # in a round
    if strategy.name == "trimmed-mean" and strategy.trim * sites < 1:
        yield f"trimmed-mean trims no one: strategy.trim = {strategy.trim:g} of {sites} sites is less than one."
    if strategy.name == "median" and sites < 3:
        yield "the median of fewer than three sites is their mean."
    if (strategy.is_flowers or strategy.name in ("fedprox", "fedavgm", "fedadam")) and _averages_nothing(agreement):
        yield f"{strategy.name} has no effect, as no weights are averaged. Set model.average_stages or share_decoder."
    sharing = [member for member in agreement.clients if member.share_decoder]
    if sharing and agreement.privacy.epsilon:
        yield "share_decoder has no effect under privacy.epsilon: only the concept map can be learnt under it."
        return
    teams = Counter((member.task, member.decoder) for member in sharing)
    for member in (member for member in sharing if teams[member.task, member.decoder] == 1):
        yield f"share_decoder gains {member.name} nothing: no other site shares a {member.decoder} decoder."


def _averages_nothing(agreement: Agreement) -> bool:
    return not any(agreement.own_parts_of(member) or agreement.averages_stages(member) for member in agreement.clients)


def _idle_if_set(agreement: Agreement) -> Iterator[tuple[str, str]]:
    strategy, model = agreement.strategy.name, agreement.model
    tasks = {member.task for member in agreement.clients}
    is_robust, with_strategy = strategy in ("median", "trimmed-mean"), f'with the strategy "{strategy}"'
    is_all_tuned = all(member.tuning for member in agreement.clients)
    is_map_alone = _averages_nothing(agreement) and len(agreement.clients) > 1
    rules = [
        (strategy != "fedprox", with_strategy, ["strategy.proximal"]),
        (strategy not in ("fedavgm", "fedadam"), with_strategy, ["strategy.momentum"]),
        (strategy != "trimmed-mean", with_strategy, ["strategy.trim"]),
        (is_robust, with_strategy, ["strategy.weighting"]),
        (len(tasks) == 1 and not is_robust, "when all sites do one task", ["strategy.weighting"]),
        (is_all_tuned, "when every site has `tuning`", ["training.validate_every", "training.self_critical_rounds"]),
        (len(agreement.clients) == 1, "with one site", ["strategy.learning_rate"]),
        (not agreement.privacy.adds_noise, "without privacy.noise or privacy.epsilon", ["privacy.delta"]),
        (agreement.privacy.epsilon, "under privacy.epsilon, which keeps the stages at home", ["model.average_stages"]),
        (model.encoder == "none", "without model.encoder", ["model.encoder_depth", "model.encoder_order"]),
        (model.encoder == "none", "without model.encoder", ["model.encoder_layer"]),
        (not model.uses_concepts, "without aligning or integrating", ["features.detector"]),
        (is_map_alone, "when only the concept map is shared", ["strategy.learning_rate"]),
        (
            "captioning" not in tasks,
            "without a captioning site",
            ["training.beam_size", "training.self_critical_rounds"],
        ),
    ]
    return ((key, reason) for applies, reason, keys in rules if applies for key in keys)
