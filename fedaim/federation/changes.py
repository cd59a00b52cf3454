"""Says in plain words how two agreements differ."""

from fedaim.federation.parts import Parts
from fedaim.settings.schema import Agreement
from fedaim.settings.stored import flattened


def changes_between(before: Agreement, after: Agreement, site: str | None = None) -> list[str]:
    """For a `site`, what changes in its own sharing comes first."""
    lines = _changes_in_sharing(before, after, site) if site else []
    old, new = ({member.name: member for member in side.clients} for side in (before, after))
    lines += [f"{name} joins, for {member.task}." for name, member in new.items() if name not in old]
    lines += [f"{name} leaves." for name in old if name not in new]
    then, now = (
        flattened(side.model_dump(mode="json", exclude={"clients", "faults", "meteor"}))
        | {
            f"clients.{m.name}.{key}": value
            for m in side.clients
            if m.name in old and m.name in new
            for key, value in m
        }
        for side in (before, after)
    )
    lines += [
        f"{key} was {then.get(key)!r} and becomes {now.get(key)!r:.200}."
        for key in now | then
        if then.get(key) != now.get(key)
    ]
    return lines or ["The order of the sites changes."] * (list(old) != list(new))


def _changes_in_sharing(before: Agreement, after: Agreement, site: str) -> list[str]:
    old, new = ({part.name: part for part in Parts(side) if site in part.trainers} for side in (before, after))
    lines = []
    for name, part in new.items():
        if name not in old:
            others = ", ".join(sorted(part.receivers - {site})) or "no other site"
            how = "masked" if part.is_masked else "unmasked"
            lines.append(f"This site begins to share its {name}, with {others}, {how}. It can reveal: {part.reveals}")
        elif added := sorted(part.receivers - old[name].receivers):
            lines.append(f"The average of this site's {name} also goes to {', '.join(added)}.")
    lines += [f"This site stops sharing its {name}." for name in old if name not in new]
    was, becomes = before.privacy, after.privacy
    if was.epsilon and not (becomes.epsilon and becomes.epsilon <= was.epsilon):
        lines.append(
            "Each group gets a weaker guarantee." if becomes.adds_noise else "This site's updates get NO noise."
        )
    if becomes.noise < was.noise and becomes.epsilon:
        lines.append("The noise covers each group, and no longer this site's whole data set.")
    elif becomes.noise < was.noise:
        lines.append("This site's updates get less noise." if becomes.noise else "This site's updates get NO noise.")
    if bare := [name for name, part in new.items() if not part.is_masked and name in old and old[name].is_masked]:
        lines.append(f"The server sees this site's own updates, and no longer only a sum: {', '.join(bare)}.")
    return lines
