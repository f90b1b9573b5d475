"""Packs molecules into tiles, in as few array shapes as will waste little."""

import math

import numpy as np

from ogbg_molpcba.batching.graphs import Batch, Source, Wiring, build_batch
from ogbg_molpcba.data.molecules import Molecules

_TRIAL_BATCHES = 100
_TYPICAL_ATOMS, _TYPICAL_BONDS = 26, 28  # in ogbg-molpcba


class Batcher:
    """Makes batches of up to `batch_size` molecules, in a multiple of `num_devices` tiles.

    `tile_nodes` is the size of tile to aim for; None gives each device a single flat graph.
    `sizes` holds the graph sizes of the molecules that will be batched. The shapes are fitted to
    them; without it, a coarse series of shapes serves any molecules.
    """

    def __init__(
        self,
        wiring: Wiring,
        batch_size: int,
        num_devices: int,
        tile_nodes: int | None,
        sizes: np.ndarray | None = None,
    ) -> None:
        self.wiring = wiring
        self.batch_size = batch_size
        typical = wiring.sizes(np.array(_TYPICAL_ATOMS), np.array(_TYPICAL_BONDS))
        nodes = batch_size * (typical[0] if sizes is None else sizes[:, 0].mean())
        tiles_per_device = round(min(nodes / (tile_nodes or math.inf), batch_size) / num_devices)
        self.num_tiles = num_devices * max(tiles_per_device, 1)
        per_tile = math.ceil(batch_size / self.num_tiles)
        # Spare slots let other tiles take more molecules when one holds a large one.
        self.num_slots = 1 + per_tile if self.num_tiles == 1 else _round_up(1 + 1.2 * per_tile)
        if sizes is None:
            self.shapes = [np.array([*map(_round_up, per_tile * typical * (0.3, 0.32))])]
        else:
            self.shapes = self._fit_shapes(sizes)

    def batch(
        self, molecules: Molecules, chosen: np.ndarray, labels: np.ndarray | None = None
    ) -> Batch:
        molecule, shape = self.arrange(molecules, chosen)
        return build_batch(Source.of(molecules, labels), molecule, self.wiring, shape)

    def arrange(
        self, molecules: Molecules, chosen: np.ndarray
    ) -> tuple[np.ndarray, tuple[int, int]]:
        """Returns the molecule in each slot of each tile, or -1; and a tile's nodes and edges."""
        sizes = self.wiring.sizes(molecules.num_atoms[chosen], molecules.num_bonds[chosen])
        placed, needed = self._pack(sizes)
        shape = next((shape for shape in self.shapes if (needed <= shape).all()), self.shapes[-1])
        while (needed > shape).any():
            shape = 2 * shape
        molecule = np.where(placed >= 0, chosen[placed], -1).astype(np.int32)
        return molecule, (int(shape[0]), int(shape[1]))

    def _pack(self, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Deals the largest molecules first, to the lightest tiles.

        Returns the row of `sizes` in each slot, and the nodes and edges that a tile must hold.
        """
        placed = np.full((self.num_tiles, self.num_slots), -1)
        if self.num_tiles == 1:
            placed[0, : len(sizes)] = np.arange(len(sizes))
        else:
            weight = sizes.sum(axis=1)
            waiting = np.argsort(-weight, kind='stable')
            load, count = np.zeros(self.num_tiles), np.zeros(self.num_tiles, int)
            while waiting.size:
                tiles = np.argsort(load, kind='stable')[: waiting.size]
                tiles = tiles[load[tiles] < load[tiles[0]] + weight[waiting[0]]]
                dealt, waiting = waiting[: tiles.size], waiting[tiles.size :]
                placed[tiles, count[tiles]] = dealt
                load[tiles] += weight[dealt]
                count[tiles] += 1
                load[count == self.num_slots - 1] = np.inf
        totals = np.where(placed[..., None] >= 0, sizes[placed], 0).sum(axis=1)
        return placed, totals.max(axis=0) + np.array([1, 0])  # the padding graph needs a node

    def _fit_shapes(self, sizes: np.ndarray) -> list[np.ndarray]:
        """Three shapes: for most batches, for nearly all, and for the rest but for giants."""
        tile_share = sizes[:, 0].mean() * self.batch_size / self.num_tiles
        ordinary = sizes[sizes[:, 0] <= max(tile_share, 4 * np.median(sizes[:, 0]))]
        # A fixed generator: the shapes depend on the data alone, so compiled steps can be reused.
        trials = np.random.default_rng(0).choice(ordinary, (_TRIAL_BATCHES, self.batch_size))
        needed = np.array([self._pack(trial)[1] for trial in trials])
        most, nearly_all = np.quantile(needed, [0.85, 1.0], axis=0)
        rest = np.maximum(1.25 * nearly_all, ordinary.max(axis=0) + 1)
        return [np.array([*map(_round_up, shape)]) for shape in (most, 1.02 * nearly_all, rest)]


def _round_up(count: float) -> int:
    # A GPU pads the operands of a long product, in a copy, unless its length divides evenly.
    multiple = 128 if count > 4096 else 8
    return multiple * max(math.ceil(count / multiple), 1)
