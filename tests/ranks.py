"""Real processes, joined in a gloo group on loopback, that run a test's functions."""

import gc
import io
import multiprocessing
import os
import runpy
import shutil
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

_PATIENCE = 120


def _serve(rank, size, store, pipe):
    torch.set_num_threads(1)
    timeout = timedelta(seconds=_PATIENCE)
    dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)
    while True:
        function = cloudpickle.loads(pipe.recv_bytes())
        gc.freeze()  # Accelerate asks for full collections, each of which would scan every import.
        try:
            pipe.send_bytes(cloudpickle.dumps((True, function(rank))))
        except BaseException:
            pipe.send_bytes(cloudpickle.dumps((False, traceback.format_exc())))
        gc.collect()


class Ranks:
    """``ranks(function)`` calls ``function(rank)`` in every process, and returns the results.

    The processes serve one test after another, and are replaced after a failure.
    """

    def __init__(self, size):
        self.size, self._processes = size, []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        self._folder, self._pipes = tempfile.TemporaryDirectory(), []
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = rank, self.size, Path(self._folder.name, "store"), theirs
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def __call__(self, function, dying=()):
        if not self._processes:
            self._start()
        module = sys.modules[function.__module__]
        cloudpickle.register_pickle_by_value(module)
        try:
            for pipe in self._pipes:
                pipe.send_bytes(cloudpickle.dumps(function))
            return [self._result(rank) for rank in range(self.size) if rank not in dying]
        except BaseException:
            dying = True
            raise
        finally:
            cloudpickle.unregister_pickle_by_value(module)
            if dying:
                self.close()

    def _result(self, rank):
        assert self._pipes[rank].poll(_PATIENCE), f"rank {rank} hangs"
        succeeded, value = cloudpickle.loads(self._pipes[rank].recv_bytes())
        assert succeeded, f"rank {rank} failed:\n{value}"
        return value

    def close(self):
        while self._processes:
            process = self._processes.pop()
            process.kill()
            process.join()


def in_processes(function, *arguments):
    """The results of `function` on each tuple of arguments, all at once."""
    context = multiprocessing.get_context("forkserver")
    with context.Pool(len(arguments), initializer=gc.freeze, maxtasksperchild=1) as pool:
        return pool.starmap_async(function, arguments, chunksize=1).get(200)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def started(command, **options):
    """A process that is ended on leaving, whatever happens. torchrun then ends its ranks."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), **pipes, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def torchrun(*arguments, ranks=2):
    return [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--master-addr=127.0.0.1", f"--master-port={free_port()}", *arguments),
    ]


def output_on_two_ranks(script, *arguments):
    """Runs `script` with torchrun's variables, in processes that need not import torch again."""
    words, port = list(map(str, (script, *arguments))), free_port()
    return "".join(in_processes(_run_as_rank, *((rank, port, words) for rank in range(2))))


def _run_as_rank(rank, port, words):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    sys.argv, sys.path = words, [str(Path(words[0]).parent), *sys.path]
    with redirect_stdout(io.StringIO()) as output:
        runpy.run_path(words[0], run_name="__main__")
    return output.getvalue()


def output_of(command, **options):
    with started(command, **options) as process:
        output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    return output


def can_make_namespaces():
    return sys.platform == "linux" and os.geteuid() == 0 and bool(shutil.which("tc"))
