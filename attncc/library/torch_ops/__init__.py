"""What `torch.compile`, `torch.export` and autograd see."""
