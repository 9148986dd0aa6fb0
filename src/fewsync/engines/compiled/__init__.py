"""A client's whole round as machine code, with Python only between rounds.

::

    engine.py            keeps the traces current
    hooks.py, graphs.py  trace the algorithm's hooks, and the model's gradient
    lowering/            turns their operations into statements.py, over expressions.py
    gradient.py          puts a graph's statements within a step, and code.py makes the programs
    convolutions/        fuses convolutions with pools, and expands them into simpler statements
    passes.py            fuses loops, and drops what is dead
    sharing.py           cuts statements into parts for the cores that share a client
    planning.py          picks each statement's kernels, and each temporary's place
    printing.py          shows statements as text
    kernels/             writes a kernel for each kind of statement, in LLVM's language
    jit.py               compiles kernels, and keeps them on disk
    program.py           emits a plan as a table of calls, and machine.py runs rows of such tables
    worklist.py, feed.py list a cohort's steps as such rows, and share them among threads
    layers.py            runs large layers in these kernels during evaluation

Kernels take their sizes and numbers at run time, so few are needed, and models share them.
"""
