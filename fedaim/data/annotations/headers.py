"""The headers that people give their columns. They are compared without case, spaces or punctuation."""

import re
from collections import defaultdict
from collections.abc import Sequence


def fold(header: object) -> str:
    return re.sub(r"[\W_]+", "", str(header).casefold())


def _table(**headers: str) -> dict[str, list[str]]:
    return {name: text.split() for name, text in headers.items()}


# By preference.
USUAL_HEADERS = _table(
    image="filename imagename imagepath imagefile image img imgpath imgname filepath file photo path",
    image_id="imageid imgid cocoid",
    caption="captions caption sentences sentence comment text description raw",
    question="question questiontext",
    question_id="questionid qid",
    answer="answers answer multiplechoiceanswer label",
    answer_type="answertype",
    split="split",
)
# Tried where a file has none of the usual ones.
RARER_HEADERS = _table(
    image="images imagepaths imagefiles imagefilename imgfile fname picture figurepath dicompath dicomid "
    "sopinstanceuid imageurl captioning video videos videoname videopath videofile clip clipname volume "
    "volumename imageindex pathtoimage digitalobjectpath name",
    folder="folder foldername subfolder directory dir",
    image_id="videoid vid clipid",
    caption="report captionstr captiontext txt suffix reporttext findings sectionfindings findingsen impression "
    "impressions sectionimpression impressionsen dcdescription dctermsdescription scopeandcontent",
    question="questions query prompt instruction problem user prefix text input",
    answer="directanswers correctanswer gtanswer groundtruth response output assistant suffix answerkey answeridx "
    "answerindex correctchoiceidx correctoption",
    maybe_split="splitname datasplit datasetsplit imagesplit set setname subset partition phase fold",
    is_train="istrain istraining",
    is_val="isval isvalid isvalidation",
    is_test="istest",
    maybe_choices="choices options choicestext candidates",
    group="group",
    rejected="isrejected isprecanned wascancelled rejected",
    keep="active isactive ktotag desirable",
    label="label iscorrect match ismatch",
    context="input",
    history="history",
    start="starttime starttimestamp startsec startseconds starts timestart timestampstart begintime start begin "
    "clipstart segmentstart tcin timein",
    end="endtime endtimestamp endsec endseconds ends timeend timestampend stoptime stoptimestamp end stop "
    "clipend segmentend tcout timeout",
    duration="duration",
    span="timestamps timestamp segment span",
)
# A file of results may hold the true text too, so these come first there.
PREDICTION_HEADERS = (
    "prediction predictions pred predicted predanswer predictedanswer modelanswer predcaption predictedcaption "
    "generatedcaption generatedtext hypothesis modeloutput output response"
).split()
RIGHT_CHOICE_HEADERS = ("correctanswer", "correct", "rightanswer", "gtanswer")
VAGUE_HEADERS = ("comment", "description")  # beside `findings`, these are about the examination
# Never taken as the caption unasked, but named when another column is.
OTHER_TEXT_HEADER = re.compile(
    r"(dc)?title|alttext|abstract|summary|conclusions?|(caption|description)(?!id|no|nr)[a-z]{2}"
)
# Those that are never read unasked, with the setting that would.
UNREAD_HEADERS = {
    "context": re.compile(r"context|hint"),
    "start": re.compile(r"(start|begin|end|stop)(frame|ms|timems)|frame(start|end)"),
}
KEY_HEADER = re.compile(
    r".*(id|key|identifier|shelfmark|inventory|accession|study|exam|case|patient|subject)(number|no|num|nr)?"
)
VISIT_HEADER = re.compile(r"(study|accession|exam|visit)(id|number|no|instanceuid)?|.*date(time)?")
PATIENT_HEADER = re.compile(r"(patient|subject|person|p)(id|number|no)?")
_CHOICE = re.compile(r"(choices?|options?|opt?|candidate|ans|answer|a)([a-j]|\d)|([a-j])")


def choice_columns(folded: Sequence[str], stem: str | None = None) -> list[int]:
    """The positions, in their own order, of columns such as "Choice A", "a0" or "options.B"."""
    families: dict[str, dict[str, int]] = defaultdict(dict)
    for i, header in enumerate(folded):
        if header and (_CHOICE.fullmatch(header) if stem is None else header[:-1] == stem):
            families[header[:-1]][header[-1]] = i
    for family in families.values():
        marks = "".join(sorted(family))
        if len(marks) > 1 and any(run.startswith(marks) for run in ("abcdefghij", "0123456789", "123456789")):
            return [family[mark] for mark in marks]
    return []
