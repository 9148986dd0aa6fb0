"""Reads what a launcher such as `torchrun` tells a process, without importing torch."""

import os

_SIZES = (
    "WORLD_SIZE",  # torchrun. It comes first, since the others may have started torchrun.
    "OMPI_COMM_WORLD_SIZE",  # Open MPI's mpirun
    "MV2_COMM_WORLD_SIZE",  # MVAPICH's
    "PMI_SIZE",  # MPICH's and Intel MPI's
    "SLURM_STEP_NUM_TASKS",  # srun. sbatch sets SLURM_NTASKS even for a script of one process.
)


def is_first_rank() -> bool:
    """Returns whether this process is rank 0, or was not started by `torchrun` at all."""
    return os.environ.get("RANK", "0") == "0"


def launch_size() -> tuple[str, int]:
    """Returns the name and value of the variable that counts the launched processes."""
    for variable in _SIZES:
        if os.environ.get(variable, "").isdecimal():
            return variable, int(os.environ[variable])
    return "", 1


def is_launched() -> bool:
    """Returns whether this process is one of several ranks."""
    return launch_size()[1] > 1
