"""From a `score_mod` or `mask_mod` to a Triton helper: recorded on a tape, replayed as ATen ops, and written out."""
