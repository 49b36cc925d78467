"""Which sample stands at each position of the endless training stream.

The stored samples are cut into lanes, and the stream visits the lanes in turn. Every epoch each lane shuffles its
blocks, and the samples within each. A worker owns a run of whole lanes, so it reads only their bytes and needs one
block a lane at a time. None of this depends on the number of workers or shards.
"""

import numpy as np

_MANY_SAMPLES = 2**17


class SampleOrder:
    """The order of a data set's samples, for one seed."""

    def __init__(self, count: int, block_samples: int, seed: int) -> None:
        self.count = count
        self.seed = seed
        self.lanes = min(count, 256 if count >= _MANY_SAMPLES else 64)
        # Bit-reversed turns spread any stretch of the stream evenly over the workers.
        self._lane_of_turn = np.array(sorted(range(self.lanes), key=lambda lane: f"{lane:08b}"[::-1]))
        lengths = np.empty(self.lanes, np.int64)
        lengths[self._lane_of_turn] = (count - np.arange(self.lanes) + self.lanes - 1) // self.lanes
        self._lane_starts = lengths.cumsum() - lengths
        self._lane_of_sample = np.repeat(np.arange(self.lanes, dtype=np.uint64), lengths)
        self._piece_of_sample = np.arange(count) // block_samples + self._lane_of_sample.astype(np.int64)
        self._latest: tuple[int, np.ndarray] | None = None

    def _shuffled(self, epoch: int) -> np.ndarray:
        if self._latest is None or self._latest[0] != epoch:
            bits = np.random.Philox(key=[self.seed, epoch])
            piece_ranks = bits.random_raw(self._piece_of_sample[-1] + 1).argsort().astype(np.uint64)
            keys = self._lane_of_sample << 56 | piece_ranks[self._piece_of_sample] << 32
            self._latest = epoch, (keys | bits.random_raw(self.count) >> 32).argsort(kind="stable")
        return self._latest[1]

    def share(self, step: int, batch: int, rank: int, workers: int) -> tuple[np.ndarray, np.ndarray]:
        """A worker's rows of a step's global batch, and the samples that stand in them."""
        epochs, within = np.divmod(step * batch + np.arange(batch), self.count)
        depth, turns = np.divmod(within, self.lanes)
        lanes = self._lane_of_turn[turns]
        rows = np.flatnonzero(lanes * workers // self.lanes == rank)
        places = self._lane_starts[lanes[rows]] + depth[rows]
        epochs = epochs[rows]
        samples = np.empty(len(rows), np.int64)
        for epoch in np.unique(epochs):
            samples[epochs == epoch] = self._shuffled(int(epoch))[places[epochs == epoch]]
        return rows, samples
