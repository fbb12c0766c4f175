"""The worker processes, each replaced as it dies."""

import multiprocessing
import signal
from multiprocessing.connection import wait

from tests.chaos.plan import ANYWHERE, STEPS
from tests.chaos.worker import Outcome, work

#: How many seconds may pass with no call ending before the run counts as stuck.
STALL = 120

# Hundreds are started, so they fork from a process that has done the imports. That process is not
# this one, which has the fake's threads.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.chaos.worker", "httpcore", "psycopg", "redis"])


class Crew:
    def __init__(self, site):
        self._site = site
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
            while queue and len(self._busy) < self._site.settings.workers:
                self._hand_out(queue.popleft())
            ready = wait(self._busy, STALL)
            if not ready:
                raise TimeoutError(f"No call has ended for {STALL} s: {[*self._busy.values()]}")
            yield from [(self._busy.pop(pipe), self._hear(pipe)) for pipe in ready]

    def kill_one(self):
        """Kill the worker that has been longest at its task, whatever it is doing."""
        self._kill(list(self._busy)[:1])

    def kill_all(self):
        self._kill(list(self._processes))

    def _kill(self, pipes):
        for pipe in pipes:
            self._processes[pipe].kill()
        for pipe in pipes:
            self._processes[pipe].join()
            if pipe not in self._busy:  # else its task is still to be heard of
                self._bury(pipe)

    def _bury(self, pipe):
        del self._processes[pipe]
        pipe.close()

    def _hand_out(self, task):
        idle = (pipe for pipe in self._processes if pipe not in self._busy)
        pipe = next(idle, None) or self._hire()
        pipe.send(task)
        self._busy[pipe] = task

    def _hire(self):
        ours, theirs = _context.Pipe()
        with theirs:
            self._processes[ours] = _context.Process(target=work, args=(self._site, theirs))
            self._processes[ours].start()
        return ours

    def _hear(self, pipe):
        process = self._processes[pipe]
        try:
            outcome = pipe.recv()
        except (EOFError, ConnectionResetError):
            outcome = Outcome(ANYWHERE)
        if outcome.what in (*STEPS, ANYWHERE) or not process.is_alive():
            process.join(STALL)
            if process.exitcode != -signal.SIGKILL:
                raise RuntimeError(f"A worker ended with {process.exitcode}, and not by kill -9.")
            self._bury(pipe)
        return outcome
