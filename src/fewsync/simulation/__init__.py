"""The simulator, which trains any number of clients on the available cores, GPUs and machines."""
