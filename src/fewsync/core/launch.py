"""What a launcher tells a process. It needs no torch, so the command can ask at once."""

import os

_SIZES = (
    "WORLD_SIZE",  # torchrun. It comes first, since the others may have started torchrun.
    "OMPI_COMM_WORLD_SIZE",  # Open MPI's mpirun
    "MV2_COMM_WORLD_SIZE",  # MVAPICH's
    "PMI_SIZE",  # MPICH's and Intel MPI's
    "SLURM_STEP_NUM_TASKS",  # srun. sbatch sets SLURM_NTASKS even for a script of one process.
)


def is_first_rank() -> bool:
    """True too for a process that `torchrun` did not start."""
    return os.environ.get("RANK", "0") == "0"


def launch_size() -> tuple[str, int]:
    """Return the variable that says how many processes were started together, and its value."""
    for variable in _SIZES:
        if os.environ.get(variable, "").isdecimal():
            return variable, int(os.environ[variable])
    return "", 1


def is_launched() -> bool:
    """Return whether this process is one of several ranks."""
    return launch_size()[1] > 1
