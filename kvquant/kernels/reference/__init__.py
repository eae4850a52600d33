"""The PyTorch twins of the kernels. They run on any device, and write the same bytes."""
