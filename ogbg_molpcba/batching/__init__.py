"""From molecules to batches: stacks of equal tiles, each holding whole molecules."""
