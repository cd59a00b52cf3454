"""What a release lets programs call keeps working. Run as a program, this prints the surface of the fedaim in use."""

import inspect
import json
from pathlib import Path

import pytest
import typer

import fedaim
from fedaim import aimnet, ssm_kernels
from fedaim.cli.main import app

RELEASES = sorted(Path(__file__).with_name("stored").glob("surface-*.json"))


def commands(command, name):
    """Each is its parameters, as (name, whether it must be given, whether it may be given by position)."""
    flags = [(flag, one) for one in command.params for flag in (*one.opts, *one.secondary_opts)]
    yield name, [[f if f.startswith("-") else "an argument", one.required, not f.startswith("-")] for f, one in flags]
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {word}")


def callables():
    found = {f"{m.__name__}.{name}": getattr(m, name) for m in (fedaim, aimnet, ssm_kernels) for name in m.__all__}
    model = fedaim.load_model(Path(__file__).with_name("stored") / "format-1/run/clients/captioner")
    found |= {f"model.{name}": getattr(model, name) for name in ("caption", "caption_all", "ask", "ask_all", "look")}
    for name, function in found.items():
        is_error = function is fedaim.FedaimError
        parameters = () if is_error else inspect.signature(function).parameters.values()
        yield name, [[p.name, p.default is p.empty, p.kind is not p.KEYWORD_ONLY] for p in parameters]


def surface():
    return dict(commands(typer.main.get_command(app), "fedaim")) | dict(callables())


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_every_released_command_flag_and_argument_is_still_taken(release):
    today = surface()
    for name, then in json.loads(release.read_text()).items():
        old, new = ([key for key, _, by_position in side if by_position] for side in (then, today[name]))
        assert new[: len(old)] == old, name
        assert {key for key, _, _ in then} <= {key for key, _, _ in today[name]}, name
        assert {key for key, needed, _ in today[name] if needed} <= {key for key, needed, _ in then if needed}, name


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(taken)}" for name, taken in surface().items()) + "\n}")
