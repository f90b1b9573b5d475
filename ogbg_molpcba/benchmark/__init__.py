"""Times the fused model against the reference, in turn, on the same molecules."""
