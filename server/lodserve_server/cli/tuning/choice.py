"""Picks the winner from the finalists' times, which were taken in turns."""

from collections.abc import Sequence
from statistics import median

from lodserve_server.cli.tuning.candidates import Candidate

_MOST_FINALISTS = 4
# First times are taken at different moments, so a busy box can distort them by this much.
_FINALIST_RATIO = 1.6
# A smaller gain is not worth a change, and leaves the incumbent within 5% of the best.
_CLEAR_RATIO = 0.955
_SHARE_OF_ROUNDS = 0.75
# Times this close differ by little more than noise, which is not worth a loss of agreement.
_TIE_RATIO = 1.03


def finalists(candidates: Sequence[Candidate], incumbents: Sequence[Candidate]) -> list[Candidate]:
    passing = sorted((each for each in candidates if each.passes), key=lambda each: each.seconds)
    near = [each for each in passing if each.seconds <= _FINALIST_RATIO * passing[0].seconds]
    return [*incumbents, *[each for each in near if each not in incumbents][:_MOST_FINALISTS]]


def winner(timed: Sequence[Candidate], incumbents: Sequence[Candidate]) -> Candidate:
    """`incumbents` begins with the setting that stays unless another is clearly faster."""
    kept = incumbents[0]
    for other in incumbents[1:]:
        kept = other if _is_clearly_faster(other, kept) else kept
    clear = [each for each in timed if all(_is_clearly_faster(each, one) for one in incumbents)]
    tied = [one for one in clear if all(one.seconds <= _TIE_RATIO * each.seconds for each in clear)]
    return min(tied, key=lambda each: (-_least_agreement(each), each.seconds), default=kept)


def _least_agreement(candidate: Candidate) -> float:
    """The value is rounded, so that float32's own errors decide nothing."""
    return round(min((each.value for each in candidate.agreements), default=1.0), 3)


def paired_seconds(one: Candidate, default: Candidate) -> float:
    """Compares within each round, since two medians may come from rounds of different load."""
    return median(default.rounds) * median(_ratios(one, default))


def _ratios(one: Candidate, other: Candidate) -> list[float]:
    return [own / theirs for own, theirs in zip(one.rounds, other.rounds, strict=True)]


def _is_clearly_faster(one: Candidate, other: Candidate) -> bool:
    ratios = _ratios(one, other)
    wins = sum(ratio < 1 for ratio in ratios)
    return median(ratios) <= _CLEAR_RATIO and wins >= _SHARE_OF_ROUNDS * len(ratios)
