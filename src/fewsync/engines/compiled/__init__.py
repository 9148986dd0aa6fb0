"""A client's whole round as machine code, with Python only between rounds.

::

    engine.py            keeps the traces current
    hooks.py, graphs.py  trace the algorithm's hooks, and the model's gradient
    lowering/            turns their operations into statements.py, over expressions.py
    gradient.py          puts a graph's statements within a step, and code.py makes the programs
    passes.py            fuses statements, drops what is dead, and plans the memory
    printing.py          shows statements as text
    kernels/             writes a kernel for each kind of statement, in LLVM's language
    jit.py               compiles kernels, and keeps them on disk
    program.py           links calls of kernels into a table, and runs rows of tables
    worklist.py, feed.py list a cohort's steps as such rows, and share them among threads

Kernels take their sizes and numbers at run time, so few are needed, and models share them.
"""
