"""Writes reports that follow the image. A decoder trained on likelihood would write the normal one for everyone.

A `Labeller` says which findings to state. The report is the site's usual normal one, in which a sentence for each of
those findings takes the place of what denies it. Every sentence was written for two of the site's groups or more.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from fedaim.data.findings import findings_in, parse_list, sentences_of, truth_of
from fedaim.data.samples import Sample
from fedaim.eval.constant_text import best_constant
from fedaim.features.batches import Batches
from fedaim.features.extraction import FeatureFacts
from fedaim.features.seen import Seen
from fedaim.models.labeller import Labeller, LabellerSpec
from fedaim.settings.schema import Plan

FEWEST_GROUPS = 50  # a smaller site has too few sentences that recur
FEWEST_STATED = 3  # groups with a finding, for it to be learnt
NORMAL_SENTENCES = 4  # of a normal report that has to be put together
WITHHELD = "XXXX"  # what anonymisers leave of a word


class ReporterSpec(LabellerSpec):
    findings: str  # the text of the list
    phrases: list[str]  # a sentence for each of `names`, and then those of the normal report


class Reporter(Labeller):
    spec: ReporterSpec
    least_chance = 0.15  # lower, and the rare findings are invented in many normal reports

    def labels_of(self, sample: Sample) -> Collection[str]:
        return sample.report.stated if sample.report else ()

    def judged_labels_of(self, sample: Sample) -> Collection[str]:
        return truth_of(sample.report) if sample.report else ()

    def named_in(self, text: str) -> Collection[str]:
        return findings_in(self.spec.findings, text).stated

    def worded(self, stated: Sequence[str], seen: Seen) -> str:
        spec, due, report = self.spec, list(stated), []
        sentences = dict(zip(spec.names, spec.phrases, strict=False))
        for sentence in spec.phrases[len(spec.names) :]:
            denied = [name for name in stated if name in findings_in(spec.findings, sentence).denied]
            report += [sentences[name] for name in denied if name in due] if denied else [sentence]
            due = [name for name in due if name not in denied]
        return " ".join([*report, *(sentences[name] for name in due)])


def reporter_for(plan: Plan, train: Batches, facts: FeatureFacts) -> Reporter | None:
    """None unless the samples are reports, and enough of their sentences recur."""
    reports = [sample.report for sample in train.samples if sample.report]
    if len(reports) < len(train.samples) or len(set(train.owners)) < FEWEST_GROUPS:
        return None
    listed = reports[0].listed
    texts, sentences, findings = (defaultdict(set) for _ in range(3))  # each with the groups that have it
    for owner, (sample, *_) in zip(train.owners, train.groups, strict=True):
        for text in sample.references:
            texts[text].add(owner)
            for sentence in sentences_of(text):
                sentences[sentence].add(owner)
            for name in findings_in(listed, text).stated:
                findings[name].add(owner)
    names = [name for name in parse_list(listed).terms if len(findings[name]) >= FEWEST_STATED]
    shared = [s for s in _recurring(sentences) if WITHHELD not in s and s.endswith(".")]
    normal = _normal_report(listed, train.samples, _recurring(texts), shared)
    if not (names and normal):
        return None
    stating = [
        next((s for s in shared if findings_in(listed, s) == ((name,), ())), f"{name.capitalize()}.") for name in names
    ]
    fields = LabellerSpec.fields_for(plan, "captioning", train, facts)
    model = Reporter(ReporterSpec(**fields, names=names, findings=listed, phrases=[*stating, *normal]))
    model.fit(train)
    return model


def _recurring(groups: dict[str, set[str]]) -> list[str]:
    """The commonest first."""
    return sorted((text for text in groups if len(groups[text]) > 1), key=lambda text: -len(groups[text]))


def _normal_report(listed: str, samples: Sequence[Sample], texts: list[str], sentences: list[str]) -> list[str]:
    """The recurring report that scores best and states nothing. Or else sentences that each deny something new."""
    if whole := best_constant(samples, [text for text in texts if not findings_in(listed, text).stated]):
        return sentences_of(whole)
    report, denied = list[str](), set[str]()
    for sentence in sentences:
        found = findings_in(listed, sentence)
        if found.denied and not found.stated and denied.isdisjoint(found.denied):
            report.append(sentence)
            denied.update(found.denied)
    return report[:NORMAL_SENTENCES]
