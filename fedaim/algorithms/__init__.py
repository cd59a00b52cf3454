"""What a site computes in a round, and what the server makes of the replies. Each part names its algorithm."""

from fedaim.algorithms.averaged_weights import AveragedWeights
from fedaim.algorithms.base import Algorithm, SiteRound
from fedaim.algorithms.summed_gradients import SummedGradients
from fedaim.errors import FedaimError, suggest
from fedaim.federation.parts import Part
from fedaim.settings.schema import AVERAGED_WEIGHTS, SUMMED_GRADIENTS, Agreement

__all__ = ["ALGORITHMS", "Algorithm", "SiteRound", "algorithm_of", "register"]

# A name is only ever looked up here, so neither a kit nor a server can make a site import code.
ALGORITHMS: dict[str, type[Algorithm]] = {AVERAGED_WEIGHTS: AveragedWeights, SUMMED_GRADIENTS: SummedGradients}


def register(name: str, algorithm: type[Algorithm]) -> None:
    """`strategy.algorithm` may then name it. The server and every site must each register it."""
    ALGORITHMS[name] = algorithm


def algorithm_of(agreement: Agreement, part: Part) -> Algorithm:
    if part.algorithm not in ALGORITHMS:
        choices = suggest(part.algorithm, ALGORITHMS.keys() - {SUMMED_GRADIENTS})
        raise FedaimError(f"strategy.algorithm: no algorithm is registered here as {part.algorithm!r:.60}. {choices}")
    return ALGORITHMS[part.algorithm](agreement, part)
