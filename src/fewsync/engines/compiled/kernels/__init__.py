"""Kernels, written in LLVM's language with explicit vectors of the CPU's width."""
