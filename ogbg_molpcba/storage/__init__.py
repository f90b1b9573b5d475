"""What a run keeps on disk: its description, checkpoints, logs and reports."""
