"""Scores each client's model on the test set of every client with the same task."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fedaim.data.samples import Dataset
from fedaim.data.splits import by_image
from fedaim.eval.results import ClientResult
from fedaim.eval.task import task_of
from fedaim.features.batches import Batches
from fedaim.machine.devices import pick_device
from fedaim.machine.terminal import log
from fedaim.models.abilities import cache_for
from fedaim.models.folder import backbone_for, read_model
from fedaim.settings.member import Member
from fedaim.storage.formats import ELSEWHERE
from fedaim.storage.run_folder import RunFolder

Trained = tuple[Member, RunFolder]


def on_test_sets(trained: Sequence[Trained], datasets: Mapping[str, Dataset]) -> list[dict[str, float]]:
    """For each model, its main metric by test set. All have one task, and `datasets` are those of that task.

    Clients with the same test set are scored once, and a model's scores are kept beside its result.
    """
    contents = {name: replace(data, splits={"test": data.splits["test"]}) for name, data in datasets.items()}
    ids = {name: test.content_id() for name, test in contents.items()}
    tests = {ids[name]: test for name, test in contents.items()}
    scores = [_known(member, folder, ids[member.name]) for member, folder in trained]
    predicted: dict[str, dict[int, list[str]]] = defaultdict(dict)  # by test set, then by model
    for place, (member, folder) in enumerate(trained):
        if due := [key for key in tests if key not in scores[place]]:
            log.info("Testing %s on the other sites' test sets", folder.model(member.name))
            model, features, _ = read_model(folder.model(member.name), member.decoder)
            model, cache = model.to(pick_device()), cache_for(model, backbone_for(folder.model(member.name), features))
            for key in due:
                cache.fill(tests[key])
                predicted[key][place] = model.predict_all(Batches.of(tests[key], "test", cache))
    for key, by_model in predicted.items():
        samples = [sample for group in by_image(tests[key].splits["test"]).values() for sample in group]
        found = task_of(trained[0][0].task).main_scores(samples, list(by_model.values()))
        for place, score in zip(by_model, found, strict=True):
            scores[place][key] = score
    for place in {place for by_model in predicted.values() for place in by_model}:
        member, folder = trained[place]
        ELSEWHERE.write(folder.elsewhere(member.name), {"scores": scores[place]})
    return [{name: known[key] for name, key in ids.items()} for known in scores]


def _known(member: Member, folder: RunFolder, own_test_set: str) -> dict[str, float]:
    result, path = ClientResult.load(folder.result(member.name)), folder.elsewhere(member.name)
    return (ELSEWHERE.read(path)["scores"] if path.exists() else {}) | {own_test_set: result.test[result.metric]}
