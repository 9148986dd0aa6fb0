"""Real training over `torch.distributed`: each rank is a worker, and each holds the server too."""
