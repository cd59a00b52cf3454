import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedaim import FedaimError
from fedaim.data.federation import load_datasets
from fedaim.data.partition import divide
from fedaim.data.samples import Dataset, Sample
from fedaim.eval.spread import Spread, merged
from fedaim.settings.file import federation_from
from fedaim.settings.schema import PartitionSettings
from tests.support import write_images


def dataset_of(rows):
    """A row is an image's number, its group and its answer."""
    train = [Sample(i, f"{n}.png", (answer,), "what?", group=group) for i, (n, group, answer) in enumerate(rows)]
    held_out = {split: [Sample(0, f"{split}.png", ("yes",), "what?")] for split in ("val", "test")}
    splits = {"train": train, **held_out}
    return Dataset(Path(), splits, {s.image: f"digest {s.image}" for samples in splits.values() for s in samples})


@given(
    st.lists(st.tuples(st.integers(0, 59), st.sampled_from("abc")), max_size=80),
    st.integers(2, 10),
    st.sampled_from([{}, {"by": "answer", "alpha": 0.001}, {"by": "Answer", "alpha": 5}]),
    st.integers(0, 99),
)
def test_every_sample_goes_to_one_site_with_its_whole_group(more, sites, how, seed):
    rows = [(n, f"patient {n % 12}" if n < 40 else "", answer) for n, answer in [*enumerate("a" * 12), *more]]
    whole = dataset_of(rows)
    parts = divide(whole, PartitionSettings(sites=sites, **how), seed)
    assert sorted(s.id for part in parts for s in part.splits["train"]) == list(range(len(rows)))
    homes = Counter(unit for part in parts for unit in {s.group or s.image for s in part.splits["train"]})
    assert set(homes.values()) == {1} and len(parts) == sites
    for part in parts:
        assert part.splits["test"] == whole.splits["test"] and part.splits["val"] == whole.splits["val"]
        assert sum(part.holdings.values()) == len(part.images("train")) > 0
    again = divide(whole, PartitionSettings(sites=sites, **how), seed)
    assert [part.content_id() for part in again] == [part.content_id() for part in parts]


@pytest.mark.parametrize("alpha", [0.1, 1, 100])
def test_the_sites_shares_of_a_value_vary_as_a_dirichlet_draw_does(alpha):
    each, sites, whole = 100, 4, dataset_of([(n, "", f"answer {n % 60}") for n in range(6000)])
    parts = divide(whole, PartitionSettings(sites=sites, by="answer", alpha=alpha), 0)
    counts = [Counter(s.references[0] for s in part.splits["train"]) for part in parts]
    shares = [own[f"answer {value}"] / each for own in counts for value in range(60)]
    expected = (1 / sites) * (1 - 1 / sites) * (each + sites * alpha) / (each * (1 + sites * alpha))
    assert np.var(shares) == pytest.approx(expected, rel=0.25)


def test_without_a_column_the_sites_are_even():
    parts = divide(dataset_of([(n, "", "yes") for n in range(103)]), PartitionSettings(sites=10), 0)
    assert {len(part.images("train")) for part in parts} == {10, 11}


@pytest.fixture
def table(tmp_path):
    """With a column of patients that the settings do not call a group."""
    splits = ["val", "test", *["train"] * 16]
    rows = [
        {"image": f"{n}.png", "question": "what?", "answer": "yes", "split": split, "Patient": n // 2, "Ward": n // 6}
        for n, split in enumerate(splits)
    ]
    write_images(tmp_path / "images", [row["image"] for row in rows])
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    client = {"name": "ward", "task": "vqa", "images": tmp_path / "images", "annotations": tmp_path / "rows.json"}
    return {"topology": "hfl", "partition": {"sites": 4, "by": "ward"}, "clients": [client]}


def test_one_table_of_settings_gives_the_sites_and_keeps_patients_whole(table):
    datasets = load_datasets(federation_from(table))
    assert list(datasets) == ["ward-1", "ward-2", "ward-3", "ward-4"] and len(table["clients"]) == 1
    patients = [{s.columns["Patient"] for s in dataset.splits["train"]} for dataset in datasets.values()]
    assert sum(map(len, patients)) == 8 and datasets["ward-1"].holdings.keys() == {"0", "1", "2"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"partition.by": "wart"}, "no column 'wart'. Did you mean 'Ward'"),
        ({"partition.sites": 9}, "9 sites need as many training images or groups, and there are 8"),
        ({"partition.sites": 10**9}, "partition.sites: Input should be less than or equal to 1000"),
        ({"partition": {"sites": 2, "alpha": 1}}, "Name the column"),
        ({"partition": {"by": "answer"}}, "partition.sites is missing"),
        ({"partition": 5}, "partition: "),
        ({"clients": [{"name": "a"}, {"name": "b"}]}, r"exactly one \[\[clients\]\]"),
    ],
)
def test_a_partition_that_cannot_be_made_says_why(table, change, message):
    with pytest.raises(FedaimError, match=message):
        load_datasets(federation_from(table, change))


def test_the_worst_tenth_is_at_least_one_site():
    assert Spread.of(range(20)).worst_tenth == 0.5 and Spread.of([3, 1]) == Spread(2, 2, 1, 1, 1, 3)


def test_like_warnings_are_merged_only_when_there_are_many():
    notes = [(f"s{n}", f"s{n} has only {n} image{'s' * (n > 1)}.") for n in range(1, 21)]
    assert merged(notes[:3]) == [note for _, note in notes[:3]]
    expected = ["s1 has only 1 image. The like holds for 19 more sites.", "s2 is away.", "No Java."]
    assert merged([*notes, ("s2", "s2 is away."), *((site, "No Java.") for site, _ in notes)]) == expected
