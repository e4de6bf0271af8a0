"""From the IR to Gluon or plain Triton source, and through Triton's back end to PTX and a cubin."""
