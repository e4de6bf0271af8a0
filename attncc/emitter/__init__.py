"""From the lowered IR to Gluon source, and through Triton's back end to PTX and a cubin."""
