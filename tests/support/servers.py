"""Database servers of the tests' own, on loopback, from the machine's programs."""

import glob
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path


class NotInstalled(Exception):
    pass


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _program(name, *folders):
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *folders]))
    if not found:
        raise NotInstalled(f"{name} is not installed")
    return found


class Server:
    """Running inside a `with` block. `url()` gives a new, empty place each time."""

    user = None
    crash_signal = signal.SIGKILL

    def __enter__(self):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="sume-"))
        self._numbers = itertools.count(1)
        self._create()
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.crash()
        shutil.rmtree(self.folder)

    def start(self):
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                self._command(), stdout=log, stderr=log, user=self.user, cwd=self.folder
            )
        deadline = time.monotonic() + 60
        while not self._answers():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError((self.folder / "log").read_text())
            time.sleep(0.05)

    def crash(self):
        """Stop it with no chance to tidy up."""
        self._process.send_signal(self.crash_signal)
        self._process.wait()

    def restart(self):
        self.crash()
        self.start()

    def _create(self):
        pass


class Postgres(Server):
    crash_signal = signal.SIGQUIT  # no checkpoint, and its workers go too

    def __init__(self):
        initdb = _program("initdb", *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True))
        self._programs = Path(initdb).resolve().parent
        self.user = "nobody" if os.geteuid() == 0 else None  # it will not run as root

    def url(self):
        name = f"ledger{next(self._numbers)}"
        with self._connect() as connection:
            # Not a database, whose hundreds of files would slow each crash recovery.
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{self._url()}?options=-csearch_path%3D{name}"

    def _url(self):
        return f"postgresql://sume@127.0.0.1:{self.port}/postgres"

    def _connect(self):
        import psycopg

        return psycopg.connect(self._url(), autocommit=True)

    def _create(self):
        if self.user:
            shutil.chown(self.folder, self.user)
        command = [
            self._programs / "initdb",
            "data",
            "-U",
            "sume",
            "-A",
            "trust",
            "-N",
            "-E",
            "UTF8",
        ]
        subprocess.run(command, user=self.user, cwd=self.folder, check=True, capture_output=True)

    def _command(self):
        options = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        return [self._programs / "postgres", *options]

    def _answers(self):
        import psycopg

        try:
            self._connect().close()
        except psycopg.OperationalError:
            return False
        return True


class PgBouncer(Server):
    """In front of `postgres`. It ignores a URL's `options`, as most installations are told to."""

    def __init__(self, postgres, mode):
        self._program = _program("pgbouncer", "/usr/sbin")
        self._postgres, self._mode = postgres, mode
        self.user = postgres.user  # it will not run as root either

    def through(self, url):
        return url.replace(f":{self._postgres.port}/", f":{self.port}/")

    def _create(self):
        (self.folder / "users").write_text('"sume" ""\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self._postgres.port}\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = trust\nauth_file = users\npool_mode = {self._mode}\n"
            "ignore_startup_parameters = options\n"
        )
        if self.user:
            shutil.chown(self.folder, self.user)

    def _command(self):
        return [self._program, "pgbouncer.ini"]

    def _answers(self):
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", self.port)) == 0


class Redis(Server):
    def __init__(self, options=""):
        self._program = _program("redis-server")
        self._options = options

    def url(self):
        return f"redis://127.0.0.1:{self.port}/{next(self._numbers)}"

    def _command(self):
        options = f"--bind 127.0.0.1 --port {self.port} --databases 1024"
        options += f" --unixsocket {self.folder}/redis.sock {self._options}"
        return [self._program, *f"{options} --appendonly yes --appendfsync always".split()]

    def _answers(self):
        try:
            with socket.create_connection(("127.0.0.1", self.port)) as connection:
                connection.sendall(b"PING\r\n")
                return connection.recv(16).startswith(b"+PONG")
        except OSError:
            return False
