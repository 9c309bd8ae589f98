"""Simplex geometry: approximately equidistant classes, or probability vectors between such vertices."""

from shapeprobe.geometry.distances import ClassGram, get_upper_triangle, remove_offsets

# The maximum coefficient of variation of the distances: at nearly full rank, and at any rank.
_MAX_VARIATION, _MAX_LOW_RANK_VARIATION = 0.2, 0.1


def compute_distance_variation(gram: ClassGram) -> float:
    lengths = get_upper_triangle(gram.distances).clamp_min(0).sqrt()
    return float(lengths.std(correction=0) / lengths.mean())


def is_simplex(gram: ClassGram, rank: int) -> bool:
    return compute_distance_variation(gram) <= (
        _MAX_VARIATION if rank >= 0.7 * (len(gram.inner) - 1) else _MAX_LOW_RANK_VARIATION
    )


def has_pattern(gram: ClassGram) -> bool:
    """Return whether the distances differ enough from a simplex's to test for an order or a tree."""
    if len(gram.inner) < 4:
        return False
    return bool(
        remove_offsets(gram.distances).square().mean().sqrt() > 0.04 * get_upper_triangle(gram.distances).mean()
    )


def describe_simplex(gram: ClassGram) -> str:
    variation = compute_distance_variation(gram)
    return f"on a simplex, about equally far apart (give or take {variation:.0%}, discounting noisy directions)"
