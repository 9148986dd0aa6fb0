"""From `RawData` to tensors: the same steps for every source, which `pipeline` takes in turn."""
