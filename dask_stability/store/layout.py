"""How a run's arrays are shaped, and cut into chunks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

from dask_stability.store import encoding
from dask_stability.study.plan import ORIGINAL, Block, Field

#: Some cells: the chosen candidates, then the chosen positions along each other axis.
Positions = tuple[Sequence[int], ...]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The shape of a run's chunks, fixed when its store is made."""

    fields: dict[str, Field]
    has_grid: bool
    axes: dict[str, int]  # beside the candidates
    refits_per_chunk: int
    points_per_chunk: dict[str, int]  # by field, along its first dimension

    def fields_of(self, block: Block) -> dict[str, Field]:
        per_refit = block.number != ORIGINAL
        return {name: f for name, f in self.fields.items() if f.per_refit == per_refit}

    def positions(
        self, candidates: Sequence[int], only: Mapping[str, Sequence[int]] = {}
    ) -> Positions:
        """These candidates' cells: all of them, but along the axes that ``only`` names."""
        return candidates, *(only.get(axis, range(size)) for axis, size in self.axes.items())

    def leading(self, name: str, cell: Sequence[Any], refit: Any) -> tuple[Any, ...]:
        """Keep, of a value for each axis of a cell and one for refits, those that an array has."""
        per_refit = (*cell[1:], refit) if self.fields[name].per_refit else ()
        candidate = cell[:1] if self.has_grid else ()
        return (*candidate, *per_refit)

    def one_cell(self, name: str, refits: int) -> tuple[int, ...]:
        """The leading lengths of a tile with so many refits."""
        return self.leading(name, [1] * (1 + len(self.axes)), refits)

    def dims(self, name: str) -> tuple[str, ...]:
        return self.leading(name, ["candidate", *self.axes], "refit") + self.fields[name].dims

    def chunk_shape(self, name: str) -> tuple[int, ...]:
        """One chunk's shape: its refits, then the field's own dimensions."""
        shape = self.fields[name].shape
        own = (self.points_per_chunk[name], *shape[1:]) if shape else ()
        return (self.refits_per_chunk if self.fields[name].per_refit else 1, *own)

    def n_pieces(self, name: str) -> int:
        """How many chunks one block fills in an array."""
        shape = self.fields[name].shape
        return ceil(shape[0] / self.points_per_chunk[name]) if shape else 1

    def key(self, name: str, block: Block, piece: int) -> str:
        n_dims = len(self.fields[name].dims)
        own = (piece, *[0] * (n_dims - 1)) if n_dims else ()
        return encoding.chunk_key(name, self.leading(name, block.cell, block.number) + own)

    @property
    def bytes_per_refit(self) -> int:
        return sum(f.nbytes for f in self.fields.values() if f.per_refit)
