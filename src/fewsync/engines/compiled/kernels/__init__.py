"""The kernels, which are written in LLVM IR with explicit vectors of the CPU's width."""
