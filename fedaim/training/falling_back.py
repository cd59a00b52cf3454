"""A site keeps the model that it trained alone, if validation clearly says that it is the better one."""

from fedaim.eval.results import ClientResult
from fedaim.models.families import schedule_of
from fedaim.models.folder import read_model
from fedaim.models.seam import LocalModel
from fedaim.settings.member import Member
from fedaim.settings.schema import Agreement
from fedaim.storage.run_folder import RunFolder
from fedaim.training.learner import Learner
from fedaim.training.validation import Validated

FEW_STEPS = 320  # those of 1,000 images by default


def may_fall_back(plan: Agreement, member: Member, images: int) -> bool:
    """It doubles a site's training, so only short runs do it unasked."""
    is_short = plan.rounds * schedule_of(plan, member, images).steps <= FEW_STEPS
    return len(plan.clients) > 1 and (is_short if plan.training.fall_back is None else plan.training.fall_back)


def better_alone(learner: Learner, alone: RunFolder) -> tuple[LocalModel, ClientResult, str] | None:
    """The model of the finished run `alone`, its result and a note, if it clearly beats the learner's."""
    member, joined = learner.member, learner.choice.validate()
    model = read_model(alone.model(member.name), member.decoder)[0].to(learner.model.device)
    own = Validated.of(model, member.task, learner.choice.validation)
    if not own.clearly_beats(joined):
        return None
    result = ClientResult.load(alone.result(member.name))
    note = (
        f"{member.name} is clearly better off alone: its validation {result.metric} is {own.score:.1f}, against "
        f"{joined.score:.1f} in the federation. It keeps, and is scored by, the model that it trained alone."
    )
    return model, result, note
