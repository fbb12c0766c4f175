"""The worker processes. A worker that dies is replaced."""

import multiprocessing
import signal
import sys
from multiprocessing.connection import wait

from tests.chaos.plan import ANYWHERE, KILLS, RESEND_FAULTS
from tests.chaos.worker import Outcome, work

#: How many seconds may pass with no call ending before the run counts as stuck.
STUCK_SECONDS = 120

# Hundreds of workers are started, so they fork from a server process that has done the imports.
# They cannot fork from this process, because it has the fake's threads. Each worker imports the
# main script again, so pytest is preloaded too when it is that script.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.chaos.preload", *{"pytest"} & sys.modules.keys()])


class WorkerPool:
    def __init__(self, deployment):
        self._deployment = deployment
        self._processes = {}
        self._busy = {}

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._busy.clear()
        self.kill_all()

    def run(self, queue):
        """Yield each task of a deque with its outcome. The caller may add to it meanwhile."""
        while queue or self._busy:
            while queue and len(self._busy) < self._deployment.settings.workers:
                self._assign(queue.popleft())
            ready = wait(self._busy, STUCK_SECONDS)
            if not ready:
                raise TimeoutError(
                    f"No call has ended for {STUCK_SECONDS} s: {[*self._busy.values()]}"
                )
            yield from [(self._busy[pipe], self._receive(pipe)) for pipe in ready]

    def kill_one(self, chance):
        """Kill a busy worker, whatever it is doing."""
        self._kill(chance.sample(list(self._busy), min(len(self._busy), 1)))

    def kill_all(self):
        self._kill(list(self._processes))

    def _kill(self, pipes):
        for pipe in pipes:
            self._processes[pipe].kill()
        for pipe in pipes:
            self._processes[pipe].join()
            if pipe not in self._busy:  # `run` still has to report the task of a busy worker.
                self._remove(pipe)

    def _remove(self, pipe):
        del self._processes[pipe]
        pipe.close()

    def _assign(self, task):
        idle = (pipe for pipe in self._processes if pipe not in self._busy)
        pipe = next(idle, None) or self._start_worker()
        pipe.send(task)
        self._busy[pipe] = task

    def _start_worker(self):
        ours, theirs = _context.Pipe()
        with theirs:
            self._processes[ours] = _context.Process(target=work, args=(self._deployment, theirs))
            self._processes[ours].start()
        return ours

    def _receive(self, pipe):
        process = self._processes[pipe]
        try:
            outcome = pipe.recv()
        except (EOFError, ConnectionResetError):
            outcome = Outcome(ANYWHERE)
        if outcome.what in RESEND_FAULTS:  # Only a note. The task is still running.
            return outcome
        del self._busy[pipe]
        if outcome.what in KILLS or not process.is_alive():
            process.join(STUCK_SECONDS)
            if process.exitcode != -signal.SIGKILL:
                raise RuntimeError(f"A worker ended with {process.exitcode}, and not by kill -9.")
            self._remove(pipe)
        return outcome
