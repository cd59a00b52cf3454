"""The concept map: a linear map from an image, and the question if there is one, to the words of the public list.

Its input is a fixed, public function of the backbone's vector, so it means the same at every site. See `map_learning`
for how the sites teach it together.
"""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedaim.aimnet.concepts import seeded_normal

# Any list is followed by these, and then by one entry for a text that has no listed word.
SHORT_ANSWERS = ("yes", "no", *"zero one two three four five six seven eight nine ten".split())
COLUMNS = 256  # so many of the federation's commonest entries are predicted
LEAST_USE = 1e-5  # a share of all uses. Below it lies the rounding of a masked sum
PRODUCTS, WAVES = 16, 2  # inputs of each kind, as multiples of model.width
SHARPNESS, PLAIN_SHARE = 1.5, 0.3


class ConceptMap(nn.Module):
    def __init__(self, feature_width: int, concepts: int, width: int) -> None:
        super().__init__()
        self.width, entries = width, concepts + len(SHORT_ANSWERS) + 1
        self.centre = nn.Parameter(torch.zeros(feature_width))  # of the federation's images
        self.uses = nn.Parameter(torch.zeros(entries))  # each entry's share of the federation's texts
        self.weight = nn.Parameter(torch.zeros((PRODUCTS + WAVES) * width + feature_width, min(entries, COLUMNS)))
        self.effort = nn.Parameter(torch.zeros(1))  # the squared size of the gradients so far, which sets the step
        self.requires_grad_(False)

    @property
    def columns(self) -> Tensor:
        """The entry that each column in use predicts."""
        return columns_of(self.uses)

    def inputs(self, images: Tensor, questions: Tensor | None = None) -> Tensor:
        """images and questions (N, F) > (N, inputs), of length 1. Without a question, only the image is there.

        With one, the product of two inputs is about (k + c)(s + c), where s is the images' cosine, k a Gaussian kernel
        of the questions, and c a constant. So each kind of question gets a linear map of the image to itself.
        """
        images = F.normalize(F.normalize(images, dim=1) - self.centre, dim=1)
        if questions is None:
            return F.pad(images, (len(self.weight) - images.shape[1], 0))
        frequencies, mixer = (matrix.to(images.device) for matrix in _public_matrices(images.shape[1], self.width))
        angles = questions @ frequencies
        waves = torch.stack([angles.cos(), angles.sin()], dim=2).flatten(1)
        plain, products = (F.normalize(part, dim=1) for part in waves.tensor_split([WAVES * self.width], dim=1))
        parts = PLAIN_SHARE**0.5 * plain, products * (images @ mixer), PLAIN_SHARE**0.5 * images
        return F.normalize(torch.cat(parts, dim=1), dim=1)

    def forward(self, inputs: Tensor) -> Tensor:
        """Log-probabilities, (N, columns in use): of drawing each word from the listed words of a text."""
        columns = self.columns
        return (inputs @ self.weight[:, : len(columns)] + self.uses[columns].log()).log_softmax(1)


def columns_of(uses: Tensor) -> Tensor:
    commonest = uses.argsort(descending=True, stable=True)[:COLUMNS]
    return commonest[uses[commonest] > LEAST_USE].sort().values


@cache
def _public_matrices(feature_width: int, width: int) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):
        frequencies = seeded_normal("frequencies", feature_width * (PRODUCTS + WAVES) * width // 2)
        mixer = seeded_normal("mixer", feature_width * PRODUCTS * width)
        return SHARPNESS**0.5 * frequencies.view(feature_width, -1), mixer.view(feature_width, -1)
