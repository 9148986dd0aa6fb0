"""The compiler, which turns a client's whole round into machine code.

Python runs only between rounds. Kernels take their sizes and numbers at run time, so few kernels
are needed, and models share them. docs/compiler.md explains the stages and the terms. The modules
are listed here in the order in which they act::

    engine.py       keeps the traces up to date, and trains a cohort
    round_trace.py  traces the algorithm's hooks
    graphs.py       traces the model's forward and backward pass
    lowering/       rewrites traced operations as statements (statements.py, expressions.py)
    gradient.py     lowers the model's graph inside one of the algorithm's steps
    convolutions/   fuses convolutions with pools, and expands them into simpler statements
    passes.py       fuses loops, and drops statements whose results are never read
    sharing.py      cuts statements into parts for the cores that share a client
    planning.py     picks each statement's kernels, and each scratch buffer's offset
    kernels/        writes a kernel for each kind of statement, in LLVM IR
    jit.py          compiles kernels, and caches them on disk
    program.py      turns a plan into a table of kernel calls
    executable.py   holds the programs for a client's start, steps and end
    worklist.py     lists a cohort's steps as rows, and shares the rows among threads
    feed.py         puts each step's batch into its row
    runtime.py      runs the rows

`printing.py` shows statements as text, and `layers.py` uses the kernels during evaluation.
"""
