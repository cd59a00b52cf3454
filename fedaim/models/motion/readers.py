"""What stays at a site: a question, or the words so far, choose the moments to look at."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedaim.aimnet.blocks import zeroed
from fedaim.aimnet.motion import MOMENT_WIDTH
from fedaim.models.captioning.beam_search import State, Step, beam_search
from fedaim.models.text import spelling
from fedaim.models.vocabulary import END, PAD, START, UNKNOWN

QUERY_WIDTH, TIMES, WINDOWS = 64, 16, 4
PACE = 30.0  # how firmly an untrained writer expects a caption's words evenly along the clip
# Attention that sharpens faster than this settles on a wrong moment before the encoder has learnt the right one.
ANSWER_FOCUS, WINDOW_CHOICE, WORD_FOCUS = 0.05, 0.2, 0.125


@dataclass(frozen=True)
class Moments:
    vectors: Tensor  # (B, T, MOMENT_WIDTH), with zeros after a clip's end
    times: Tensor  # (B, T), as shares of the clip; above 1 after its end

    def of(self, clips: Tensor) -> "Moments":
        return Moments(self.vectors.index_select(0, clips), self.times.index_select(0, clips))

    def attend(self, queries: Tensor, by_time: Tensor) -> Tensor:
        """queries (B, N, MOMENT_WIDTH), and logits (B, N, T) to add > the shape of the queries"""
        relevance = (queries @ self.vectors.mT + by_time).masked_fill(self.times[:, None] > 1, -torch.inf)
        return relevance.softmax(-1) @ self.vectors


def _nearness(times: Tensor, points: int) -> Tensor:
    """(...) > (..., points): logits that fall with the distance to evenly spaced points."""
    return -(times[..., None] * points - 0.5 - torch.arange(points, device=times.device)).square()


class Answering(nn.Module):
    """A question looks into a few windows of the clip, and weighs them. One free look often misses its moment."""

    def __init__(self, answers: int) -> None:
        super().__init__()
        self.question = nn.Linear(spelling.WIDTH, QUERY_WIDTH)
        nn.init.normal_(self.question.weight)
        self.what = zeroed(nn.Linear(QUERY_WIDTH, WINDOWS * MOMENT_WIDTH))
        self.which = zeroed(nn.Linear(QUERY_WIDTH, WINDOWS))
        self.scores = nn.Linear(WINDOWS * MOMENT_WIDTH + QUERY_WIDTH, answers)

    def forward(self, moments: Moments, questions: list[str]) -> Tensor:
        """One question for each clip > logits (B, answers)"""
        asked = self.question(spelling.spelling_vectors(questions).to(moments.times.device))
        queries = ANSWER_FOCUS * self.what(asked).unflatten(1, (WINDOWS, -1))
        seen = moments.attend(queries, _nearness(moments.times, WINDOWS).mT)
        weighed = seen * 2 * (WINDOW_CHOICE * self.which(asked)).sigmoid()[..., None]
        return self.scores(torch.cat([weighed.flatten(1), asked], dim=1)).float()


class Writing(nn.Module):
    """Each word attends by what a moment shows and by when it is, so that a caption can follow the clip."""

    def __init__(self, words: int, usual_length: int) -> None:
        super().__init__()
        self.usual_length = usual_length
        self.embedding = nn.Embedding(words, QUERY_WIDTH)
        self.so_far = nn.GRU(QUERY_WIDTH, QUERY_WIDTH, batch_first=True)
        self.progress = nn.Linear(TIMES, QUERY_WIDTH, bias=False)
        nn.init.normal_(self.progress.weight)
        self.what, self.when = zeroed(nn.Linear(QUERY_WIDTH, MOMENT_WIDTH)), zeroed(nn.Linear(QUERY_WIDTH, TIMES))
        self.scores = nn.Linear(MOMENT_WIDTH + QUERY_WIDTH, words)

    def _next(self, moments: Moments, hidden: Tensor, places: Tensor) -> Tensor:
        """hidden (B, N, QUERY_WIDTH), before the words at these places > log-probabilities (B, N, words)"""
        expected = ((places + 1) / (self.usual_length + 1)).clamp(max=1)
        state = hidden + self.progress(_nearness(expected, TIMES).exp())
        by_time = self.when(state) @ _nearness(moments.times, TIMES).exp().mT
        by_time = by_time - PACE * (moments.times[:, None] - expected[:, None]).square()
        seen = moments.attend(WORD_FOCUS * self.what(state), by_time)
        return self.scores(torch.cat([seen, state], dim=-1)).float().log_softmax(-1)

    def forward(self, moments: Moments, ids: Tensor) -> Tensor:
        """One caption for each clip, (B, T) from START on > the log-probabilities of what follows each word"""
        return self._next(moments, self.so_far(self.embedding(ids))[0], torch.arange(ids.shape[1], device=ids.device))

    def search(self, moments: Moments, beams: int, longest: int) -> Tensor:
        """(B, 1 + T) ids"""
        clips = torch.arange(len(moments.times), device=moments.times.device)
        never = torch.tensor([END, PAD, START, UNKNOWN], device=clips.device)

        def step_for(unfinished: Tensor) -> Step:
            some = moments.of(unfinished)

            def step(last: Tensor, state: State, is_first: bool) -> tuple[Tensor, State]:
                place = last.new_zeros(last.numel()) if is_first else state[1] + 1
                hidden, memory = self.so_far(self.embedding(last.view(-1, 1)), None if is_first else state[0][None])
                log_probs = self._next(some, hidden.view(*last.shape, -1), place[:1])
                return log_probs.index_fill_(-1, never if is_first else never[1:], -torch.inf), (memory[0], place)

            return step

        return beam_search(step_for, clips, beams, longest + 1, per_word=True)[:, 0]
