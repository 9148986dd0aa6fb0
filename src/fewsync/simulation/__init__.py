"""The simulator: any number of clients, on the cores, GPUs and machines at hand."""
