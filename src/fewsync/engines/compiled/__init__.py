"""A client's whole round as machine code, with Python only between rounds.

::

    client.py, ../graphs.py   trace the algorithm's hooks, and the model's gradient
    lowering/                 turns their operations into statements (statements.py)
    passes.py                 fuses those, drops what is dead, and plans the memory
    kernels/                  writes a kernel for each kind of statement, in LLVM's language
    jit.py                    compiles kernels, and keeps them on disk
    program.py                links calls of kernels into a table, and runs tables
    engine.py                 lists the tables that a thread's clients need, step by step

Kernels take their sizes and numbers at run time, so few are needed, and models share them.
"""
