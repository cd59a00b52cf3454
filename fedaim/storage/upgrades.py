"""The steps that `formats` chains. Each takes what one version stored, and returns what the next would have."""

from typing import Any

from fedaim.settings.stored import flattened

# What a run of format 1 got for the settings that its file left out.
_FIRST_DEFAULTS = {
    "seed": 0,
    "rounds": 20,
    "features": {
        **{"backbone": "google/siglip-base-patch16-224", "weights": None, "grid": 6, "side": 800},
        **{"concepts": None, "detector": "auto"},
    },
    "model": {
        **{"preset": "laptop", "width": 192, "heads": 4, "ffn": 192, "dropout": 0.1},
        **dict.fromkeys(("aligning", "integrating", "mapping", "adapter", "predictor"), True),
        **{"encoder": "none", "encoder_depth": 4, "encoder_order": "W+W-H+H-"},
    },
    "training": {
        **{"batch_size": 16, "learning_rate": 2e-3, "steps": None},
        **{"validate_every": 4, "beam_size": 3, "self_critical_rounds": 0},
    },
    "strategy": {
        **{"name": "fedavg", "learning_rate": 1.0, "momentum": 0.5, "proximal": 0.01, "trim": 0.25},
        **{"weighting": "task", "precision": "float32"},
    },
    "privacy": {"secure_aggregation": False, "clip": None, "noise": 0, "delta": 1e-5},
}
_FIRST_DECODERS = {"captioning": "spatial", "vqa": "butd"}

# Release 0.2 gave these other subwords, and did not store those of a pooled arm.
RESPELT_DECODERS = ("subword",)


def note_which_settings_were_defaults(run: dict[str, Any]) -> dict[str, Any]:
    settings = run.get("settings", {})
    clients = [
        {"decoder": _FIRST_DECODERS[client["task"]], "language_model": None, "share_decoder": False}
        for client in settings.get("clients", ())
    ]
    defaults = flattened({**_FIRST_DEFAULTS, "clients": clients})
    return run | {"defaults": [key for key, value in flattened(settings).items() if defaults.get(key, ...) == value]}


def file_values_by_piece(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had three layouts. Its optimisers' moments are numbered, not named, which `Trainer` accepts."""
    arrays, record = checkpoint["arrays"], {k: v for k, v in checkpoint.items() if k not in ("format", "arrays")}
    if "round" in record:
        return {"saves": 0, "values": {"server": record}, "arrays": {f"server/{k}": a for k, a in arrays.items()}}
    if isinstance(record["rounds"], dict):  # the pooled arm's
        values = {f"best/{name}": {"rounds": rounds} for name, rounds in record["rounds"].items()}
        return {"saves": 0, "values": values, "arrays": arrays}
    return {"saves": 0, "values": {"best": record}, "arrays": arrays}


def admit_no_checksum(model: dict[str, Any]) -> dict[str, Any]:
    return model | {"weights_sha256": None}


def admit_no_chain_or_values(line: dict[str, Any]) -> dict[str, Any]:
    return line | {"previous": None, "numbers": dict.fromkeys(line.get("numbers", ()))}


def list_no_revoked_keys(kit: dict[str, Any]) -> dict[str, Any]:
    return kit | {"revoked": {}} if "sites" in kit else kit


def admit_no_groups(record: dict[str, Any]) -> dict[str, Any]:
    return {"files": record["splits"], "model": record["model"], "is_coarse": True}


def warn_of_patients_in_two_splits(result: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had this only as a note that names a file."""
    leaks = any("are both in training and held out" in note for note in result.get("data_notes", ()))
    warning = f"Some of {result['name']}'s held-out patients have been trained on. Its scores may be too high."
    return result | {"warnings": [warning] if leaks else []}


def note_exact_features(model: dict[str, Any]) -> dict[str, Any]:
    return model | {"in_int8": False}
