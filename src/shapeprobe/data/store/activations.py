"""A mapping of site to ``rows × width`` array, in memory or on disk."""

import uuid
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Union

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shapeprobe.core.errors import InputError, unknown
from shapeprobe.core.files import PathLike, atomic, check_file, existing
from shapeprobe.core.files.stores import INPUT_ARRAYS
from shapeprobe.core.text import sort_naturally
from shapeprobe.data.store.external_arrays import convert_to_rows
from shapeprobe.data.store.npz import append_metadata, read_metadata
from shapeprobe.data.store.reading import StoredArray, find_partial_path, read_store
from shapeprobe.data.store.tensors import read_tensors
from shapeprobe.data.store.writer import StoreLayout, StoreWriter, check_store

Source = Union["Activations", Mapping[str, Any], Tensor, NDArray[Any], PathLike]

_TOKENS_KEY = "_tokens"
_BLOCK_BYTES = 32 << 20


def parse_site_difference(name: str, sites: Sequence[str]) -> tuple[str, str] | None:
    """Parse ``h3-h2`` as ``("h3", "h2")``, even if ``sites`` contain hyphens; None if ``name`` is no difference."""
    candidates = ((name[:i], name[i + 1 :]) for i, character in enumerate(name) if character == "-")
    return next((pair for pair in candidates if name not in sites and pair[0] in sites and pair[1] in sites), None)


def select_sites(patterns: Sequence[str], available: Sequence[str]) -> list[str]:
    """Resolve the names, differences and globs in ``patterns`` against ``available``, in order."""
    selected: list[str] = []
    for pattern in patterns:
        if pattern in available or parse_site_difference(pattern, available):
            selected.append(pattern)
        # "*" preferably matches no dot, so "attn*" selects the attention outputs without their heads.
        elif (matches := [s for s in available if fnmatchcase(s, pattern) and s.count(".") == pattern.count(".")]) or (
            matches := [site for site in available if fnmatchcase(site, pattern)]
        ):
            selected += matches
        else:
            raise unknown("site", pattern, available)
    return list(dict.fromkeys(selected))


def list_required_sites(sites: Sequence[str], available: Sequence[str]) -> list[str]:
    """Return the ``available`` sites that are needed to compute ``sites``, which may include differences."""
    needed = {part for site in sites for part in parse_site_difference(site, available) or (site,)}
    return [site for site in available if site in needed]


class Activations(Mapping[str, NDArray[np.float32]]):
    """A mapping of site to activations. Indexing loads a site, or a difference of two, as a float32 array.

    Parameters
    ----------
    arrays
        A ``rows × width`` array for each site, in memory or on disk.
    provenance
        The model, pooling and precision that they came from. A reader checks these against its own.
    shown
        The sites and differences that the mapping lists; by default every array.
    tokens
        If rows are tokens: each row's input, position, first and last character, and word or message.
    input_hashes
        If the inputs were texts, a hash of each, to verify the row order of a label table that has the texts.
    token_statistics
        ``inputs × 3`` integers: each input's token count, the last position read, and the token id there. The last
        two are −1 where several positions are pooled.
    token_ids
        If rows are tokens: each row's token id.
    input_sketches
        A SimHash of each text's words, which checks the order of labels whose texts were put into a prompt.

    Examples
    --------
    >>> states = sp.Activations({"h1": np.ones((5, 3)), "h2": np.full((5, 3), 4.0)})
    >>> states["h2-h1"][0].tolist()
    [3.0, 3.0, 3.0]
    """

    def __init__(
        self,
        arrays: Mapping[str, Any],
        provenance: Mapping[str, Any] | None = None,
        shown: Sequence[str] | None = None,
        tokens: NDArray[np.int32] | None = None,
        input_hashes: NDArray[np.uint64] | None = None,
        token_statistics: NDArray[np.int32] | None = None,
        token_ids: NDArray[np.int32] | None = None,
        input_sketches: NDArray[np.uint8] | None = None,
    ) -> None:
        self._arrays = dict(arrays)
        self.provenance = dict(provenance or {})
        self.shown = list(self._arrays if shown is None else shown)
        self.tokens, self.input_hashes, self.input_sketches = tokens, input_hashes, input_sketches
        self.token_statistics, self.token_ids = token_statistics, token_ids
        if not self._arrays:
            raise InputError("there are no activations: arrays is empty")
        for site, array in self._arrays.items():
            if len(array.shape) != 2 or 0 in array.shape:
                raise InputError(f"site {site} has shape {tuple(array.shape)}, but must be rows × width")
            if array.shape[0] != self.rows:
                raise InputError(f"site {site} has {array.shape[0]:,} rows but {next(iter(arrays))} has {self.rows:,}")

    @classmethod
    def open(cls, source: Source, *, pool: str | None = None, mask: Any = None) -> "Activations":
        """Open saved activations, or convert those of another tool.

        Parameters
        ----------
        source
            A store, an ``.npz``, ``.npy``, ``.safetensors`` or ``.pt`` file, a mapping, one array, or a transformers
            output or its ``hidden_states``.
        pool
            How arrays of ``sequences × positions × width`` become rows: ``last``, ``mean``, ``first``, or by
            default ``tokens``.
        mask
            For such arrays, the mask of non-padding positions; ``True`` means that there is no padding.

        Returns
        -------
        Activations
            A store stays on disk until a site is read; any other file is loaded into memory.

        Examples
        --------
        >>> sp.Activations.open({"block0": np.ones((5, 7, 3))}, pool="mean", mask=True)
        Activations(5 rows; block0: 3)
        """
        if isinstance(source, Activations):
            return source
        arrays: Any = source
        metadata: dict[str, Any] = {}
        if isinstance(source, str | Path):
            path = Path(source).expanduser()
            if not path.exists() and find_partial_path(path.resolve()).exists():
                raise InputError(f"{path} is an unfinished capture; run the same capture again to finish it")
            if existing(path).is_dir():
                return cls(*read_store(path))
            arrays = read_tensors(path)
            metadata = read_metadata(path) if path.suffix == ".npz" and zipfile.is_zipfile(path) else {}
            if path.suffix == ".safetensors":
                # The format does not keep the order in which its arrays were given.
                arrays = {site: arrays[site] for site in sort_naturally(arrays)}
        arrays = dict(arrays.items()) if hasattr(arrays, "items") else {"activations": arrays}
        saved_tokens = arrays.pop(_TOKENS_KEY, None)
        rows, tokens = convert_to_rows(arrays, pool, mask)
        return cls(rows, tokens=tokens if saved_tokens is None else np.asarray(saved_tokens), **metadata)

    @property
    def rows(self) -> int:
        return next(iter(self._arrays.values())).shape[0]

    @property
    def inputs(self) -> int:
        return self.rows if self.tokens is None else int(self.tokens[-1, 0]) + 1

    def array(self, site: str) -> Any:
        """Return the underlying array of ``site``, without loading or converting it.

        Parameters
        ----------
        site
            A site that is stored, not a difference.

        Returns
        -------
        array
            A NumPy array, a tensor, or a store's array on disk.

        Examples
        --------
        >>> states.array("h1").dtype
        dtype('float64')
        """
        return self._arrays[site]

    def width(self, site: str) -> int:
        """Return the number of units at ``site``, without loading it.

        Parameters
        ----------
        site
            A site, or a difference of two.

        Returns
        -------
        int

        Examples
        --------
        >>> states.width("h2-h1")
        3
        """
        return self._arrays[self.stored([site])[0]].shape[1]

    def select(self, patterns: Sequence[str]) -> list[str]:
        """Return the sites that match ``patterns``.

        Parameters
        ----------
        patterns
            Names, globs and differences. With none, every site that the mapping lists.

        Returns
        -------
        list of str
            The matching sites, in the order of ``patterns``.

        Examples
        --------
        >>> states.select(["h2-h1", "h*"])
        ['h2-h1', 'h1', 'h2']
        """
        sites = select_sites(patterns, list(self._arrays)) or self.shown
        for site in sites:
            if len({self.width(part) for part in self.stored([site])}) > 1:
                widths = " and ".join(f"{part} has {self.width(part)}" for part in self.stored([site]))
                raise InputError(f"{site} needs two sites of one width, but {widths} units")
        return sites

    def stored(self, sites: Sequence[str]) -> list[str]:
        """Return the names of the stored arrays that ``sites`` are computed from.

        Parameters
        ----------
        sites
            Sites and differences.

        Returns
        -------
        list of str

        Examples
        --------
        >>> states.stored(["h2-h1"])
        ['h1', 'h2']
        """
        return list_required_sites(sites, list(self._arrays))

    def tensor(self, site: str, start: int = 0, stop: int | None = None) -> Tensor:
        """Return a range of rows of ``site`` in float32, checked to be finite.

        Parameters
        ----------
        site
            A site, or a difference of two.
        start, stop
            The range of rows; by default all.

        Returns
        -------
        Tensor
            ``rows × width``.

        Examples
        --------
        >>> states.tensor("h2", 0, 2).shape
        torch.Size([2, 3])
        """
        if pair := parse_site_difference(site, list(self._arrays)):
            return self.tensor(pair[0], start, stop) - self.tensor(pair[1], start, stop)
        array = self._arrays[site][start:stop]
        try:
            x = (
                array.detach().float()
                if isinstance(array, Tensor)
                else torch.from_numpy(np.require(array, np.float32, ["C", "W"]))
            )
        except (ValueError, TypeError) as error:
            raise InputError(f"site {site} does not hold numbers") from error
        if not x.sum().isfinite() and not (finite := x.isfinite().all(1)).all():
            raise InputError(f"site {site} holds NaN or inf in row {start + int(finite.int().argmin())}")
        return x

    def check(self, sites: Sequence[str]) -> None:
        """Validate the in-memory arrays of ``sites``, so that non-finite values raise before any analysis.

        Parameters
        ----------
        sites
            Sites and differences.

        Examples
        --------
        >>> states.check(["h1", "h2"])
        """
        for site in self.stored(sites):
            if not hasattr(self._arrays[site], "chunks"):
                for _ in self.blocks(site):
                    pass

    def blocks(self, site: str) -> Iterator[tuple[int, Tensor]]:
        """Iterate over ``site`` in blocks of about 32 MiB, each with the index of its first row.

        Parameters
        ----------
        site
            A site, or a difference of two.

        Returns
        -------
        iterator of (int, Tensor)

        Examples
        --------
        >>> sum(len(block) for start, block in states.blocks("h1"))
        5
        """
        chunk = getattr(self._arrays[self.stored([site])[0]], "chunks", (1,))[0]
        step = max(1, _BLOCK_BYTES // (4 * self.width(site) * chunk)) * chunk
        return ((start, self.tensor(site, start, start + step)) for start in range(0, self.rows, step))

    def take(self, site: str, rows: Tensor) -> Tensor:
        """Return the given ``rows`` of ``site``, without loading the entire site into memory.

        Parameters
        ----------
        site
            A site, or a difference of two.
        rows
            A tensor of row indices, in output order.

        Returns
        -------
        Tensor
            ``rows × width``, on the CPU.

        Examples
        --------
        >>> import torch
        >>> states.take("h2", torch.tensor([4, 0])).shape
        torch.Size([2, 3])
        """
        rows, order = rows.cpu().sort()
        result = torch.empty(len(rows), self.width(site))
        for start, block in self.blocks(site):
            first, last = torch.searchsorted(rows, torch.tensor([start, start + len(block)])).tolist()
            result[order[first:last]] = block.cpu()[rows[first:last] - start]
        return result

    def __getitem__(self, site: str) -> NDArray[np.float32]:
        return self.tensor(site).cpu().numpy()

    def __contains__(self, site: object) -> bool:
        return site in self.shown or site in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self.shown)

    def __len__(self) -> int:
        return len(self.shown)

    def __repr__(self) -> str:
        return f"Activations({self.rows:,} rows; {', '.join(f'{site}: {self.width(site)}' for site in self)})"

    @staticmethod
    def check_destination(path: PathLike, *, inputs: Sequence[object] = ()) -> tuple[Path, bool]:
        """Raise ``InputError`` if ``save`` would reject ``path``.

        Parameters
        ----------
        path
            The destination of the activations.
        inputs
            Paths that must not be replaced.

        Returns
        -------
        Path, bool
            The resolved path, and whether it will be a store.

        Examples
        --------
        >>> sp.Activations.check_destination("acts.npz")[1]
        False
        """
        suffix = Path(path).suffix
        if suffix in (".npy", ".pt", ".safetensors"):
            raise InputError(f"activations are saved as .npz or as a store directory, not as {suffix}")
        return (check_file(path, inputs=inputs), False) if suffix == ".npz" else (check_store(path, inputs), True)

    def save(self, path: PathLike) -> None:
        """Write every site to disk.

        Parameters
        ----------
        path
            An ``.npz`` file, or under any other name a store. Only what shapeprobe saved there is replaced.

        Examples
        --------
        >>> sp.Activations(acts).save("acts.npz")
        """
        path, as_store = self.check_destination(path)
        optional = {name: array for name in INPUT_ARRAYS if (array := getattr(self, name)) is not None}
        if not as_store:
            arrays = {site: self[site] for site in dict.fromkeys([*self._arrays, *self.shown])}
            with atomic(path) as temporary_path:
                with temporary_path.open("wb") as file:
                    np.savez(file, **arrays, **({} if self.tokens is None else {_TOKENS_KEY: self.tokens}))  # type: ignore[arg-type]
                append_metadata(temporary_path, self.provenance, optional)
            return
        if any(isinstance(array, StoredArray) and array.is_stored_at(path) for array in self._arrays.values()):
            raise InputError(f"these activations are read from {path}, so it will not be replaced; choose another path")
        widths, ends = {site: self.width(site) for site in self._arrays}, np.arange(1, self.rows + 1)
        layout = StoreLayout(widths, self.shown, ends, self.provenance, uuid.uuid4().hex, **optional)
        with StoreWriter(path, layout, lambda: self.tokens) as writer:
            for part in writer.list_pending_parts():
                rows = layout.get_row_range(part)
                writer.write(part, {site: self.tensor(site, rows.start, rows.stop).cpu().numpy() for site in widths})
