"""Whether an image or a question is like those that a site trained on, told from a summary that holds none of them.

The summary is their mean and their main directions. What is left of a vector outside those is its strangeness.
"""

import base64
import math
from collections.abc import Hashable, Sequence
from functools import cached_property

import numpy as np
import torch
from pydantic import BaseModel, model_validator
from torch import Tensor
from torch.nn import functional as F

FEWEST_OWNERS, OWNERS_PER_DIRECTION, MOST_DIRECTIONS = 10, 5, 32
LARGEST_SHARE = 0.25  # that one owner may have in a direction
FOLDS, ACCEPTED = 5, 0.98  # the share of a site's own new samples that should pass


class Familiar(BaseModel):
    width: int
    summary: str  # float16 in base64: the mean, and then each direction
    limit: float

    @cached_property
    def _rows(self) -> Tensor:
        rows = np.frombuffer(base64.b64decode(self.summary), "<f2").reshape(-1, self.width)
        return torch.from_numpy(rows.astype(np.float32))

    @model_validator(mode="after")
    def _check(self) -> "Familiar":
        if not len(self._rows):
            raise ValueError("it is empty")
        return self

    def are_strange(self, vectors: Tensor) -> list[bool]:
        return (~(_strangeness(self._rows, _unit(vectors)) <= self.limit)).tolist()

    @classmethod
    def of(cls, vectors: Tensor, owners: Sequence[Hashable], uses: Sequence[int] | None = None) -> "Familiar | None":
        """An owner, such as a patient, is held out whole to set the limit. None if there are too few.

        With `uses`, how often each vector occurs, an odd one that is common passes too.
        """
        numbers = {owner: number for number, owner in enumerate(dict.fromkeys(owners))}
        if len(numbers) < FEWEST_OWNERS:
            return None
        vectors, owner_of = _unit(vectors), torch.tensor([numbers[owner] for owner in owners])
        folds = [owner_of % FOLDS == fold for fold in range(FOLDS)]
        held_out = torch.cat([_strangeness(_summary(vectors[~out], owner_of[~out]), vectors[out]) for out in folds])
        rows = _summary(vectors, owner_of).half()
        own = _strangeness(rows.float(), vectors).repeat_interleave(torch.tensor(uses or [1] * len(vectors)))
        summary = base64.b64encode(rows.numpy().astype("<f2").tobytes()).decode()
        return cls(width=vectors.shape[1], summary=summary, limit=round(max(map(_upper, (held_out, own))) + 1e-4, 6))


def _unit(vectors: Tensor) -> Tensor:
    return F.normalize(vectors.float().cpu(), dim=1)


def _summary(vectors: Tensor, owner_of: Tensor) -> Tensor:
    """A direction that is largely one owner's would show that owner's vector, and is left out."""
    mean = vectors.mean(0)
    centred = vectors - mean
    sizes, weights = torch.linalg.eigh((centred @ centred.T).double())
    count = min(MOST_DIRECTIONS, len(owner_of.unique()) // OWNERS_PER_DIRECTION)
    sizes, weights = sizes[-count:], weights[:, -count:].float()
    shares = torch.zeros(int(owner_of.max()) + 1, count).index_add_(0, owner_of, weights**2)
    is_kept = (shares.amax(0) <= LARGEST_SHARE) & (sizes > 1e-5)
    return torch.cat([mean[None], F.normalize(weights[:, is_kept].T @ centred, dim=1)])


def _strangeness(rows: Tensor, vectors: Tensor) -> Tensor:
    centred = vectors - rows[0]
    return (centred - centred @ rows[1:].T @ rows[1:]).square().sum(1)


def _upper(values: Tensor) -> float:
    return float(values.kthvalue(min(len(values), math.ceil(ACCEPTED * (len(values) + 1)))).values)
