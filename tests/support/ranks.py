"""Run a function on real ranks. The processes are kept between tests, since a start takes long."""

import multiprocessing
import os
import traceback
from multiprocessing.connection import wait

from ds_latent.common.errors import SharedError

SECONDS = 120


class Ranks:
    def __init__(self, size):
        self.size, self._processes, self._pipes = size, [], []

    def __call__(self, function, *arguments):
        """Each rank's `function(world, *arguments)`, or the SharedError that all of them raised."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, arguments))
        replies = {}
        try:
            while waiting := [pipe for pipe in self._pipes if pipe not in replies]:
                ready = wait(waiting, SECONDS)
                assert ready, f"no answer in {SECONDS} s: a deadlock?"
                for pipe in ready:
                    succeeded, replies[pipe] = pipe.recv()
                    assert succeeded, replies[pipe]
        except BaseException:
            self.stop()
            raise
        results = [replies[pipe] for pipe in self._pipes]
        if isinstance(results[0], SharedError):
            assert {str(result) for result in results} == {str(results[0])}
            raise results[0]
        return results

    def stop(self):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        context, job = multiprocessing.get_context("forkserver"), f"test-{os.urandom(8).hex()}"
        # Imported once for all ranks.
        context.set_forkserver_preload(["ds_latent.parts", "ds_latent.trainer.loop"])
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = rank, self.size, job, theirs
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)


def _serve(rank, size, job, pipe):
    from ds_latent.distributed.launchers import Placement
    from ds_latent.distributed.world import World

    world = World(Placement("test", rank, size, rank, local_job=job), SECONDS)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((True, function(world, *arguments)))
        except SharedError as error:
            pipe.send((True, SharedError(str(error))))
        except BaseException:
            pipe.send((False, traceback.format_exc()))
