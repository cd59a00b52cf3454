"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from fedaim.eval.vqa import VqaRule

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
FederationFile = Annotated[Path, typer.Argument(metavar="FILE", help="The federation, in TOML.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")]
From = Annotated[
    Path | None, typer.Option("--from", metavar="OLD_OUT", help="Go on from an earlier run, which is left as it is.")
]
Forget = Annotated[
    list[str] | None,
    typer.Option(metavar="SITE", help="With --from: start afresh, so that nothing learnt from this site remains."),
]
FollowLinks = Annotated[bool, typer.Option("--follow-links", help="Allow links out of --images.")]
Encoding = Annotated[str, typer.Option(help="The text files' encoding, if it is not UTF-8.")]
ColumnNames = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="FIELD=HEADER", help="Read a field from another header: image=photo_id."),
]
Rule = Annotated[
    VqaRule,
    typer.Option(
        case_sensitive=False,
        help="For VQA: the official script's rule, or that of the challenge server and TextVQA, which always "
        "normalises answers.",
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, such as model.width=256."),
]


def column_names(assignments: list[str] | None) -> dict[str, str]:
    return {field: header for field, _, header in (text.partition("=") for text in assignments or ())}


Findings = Annotated[
    str | None, typer.Option(metavar="chest|FILE", help="Also score reports by the findings of this list.")
]
