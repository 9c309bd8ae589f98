"""Detecting duplicate rows."""

from collections.abc import Iterable
from hashlib import sha1

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def compute_row_ids(sites: Iterable[Iterable[Tensor]]) -> NDArray[np.int64]:
    """Return one ID per row, equal for rows that are identical at every site. Each site is an iterable of blocks."""
    ids = None
    for blocks in sites:
        # Adding zero turns -0.0 into 0.0.
        digests = (
            b"".join([sha1(row).digest()[:8] for row in (block + 0).contiguous().cpu().numpy()]) for block in blocks
        )
        site_ids = np.unique(np.frombuffer(b"".join(digests), np.int64), return_inverse=True)[1]
        ids = site_ids if ids is None else np.unique(ids * len(site_ids) + site_ids, return_inverse=True)[1]
        if ids.max() + 1 == len(ids):
            break
    return np.empty(0, np.int64) if ids is None else ids


def compute_duplicate_ids(x: Tensor) -> NDArray[np.int64]:
    """Group rows like ``compute_row_ids``, with other IDs. Only rows with equal partial checksums are hashed."""
    checksums = (x[:, :: max(1, x.shape[1] // 8)] + 0).view(torch.int32).sum(1).cpu().numpy()
    _, ids, counts = np.unique(checksums, return_inverse=True, return_counts=True)
    colliding = np.flatnonzero(counts[ids] > 1)
    if len(colliding):
        ids[colliding] = len(counts) + compute_row_ids([(x[rows] for rows in torch.from_numpy(colliding).split(1024))])
    return ids
