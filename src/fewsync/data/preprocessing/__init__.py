"""Turns `RawData` from any source into tensors. `pipeline` runs the steps in order."""
