"""Real PostgreSQL and MariaDB servers, each on a loopback port with a folder of its own."""

import contextlib
import glob
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psycopg
import pymysql

from tests.support.kernels import missing
from tests.support.server import eventually, free_port

USER, PASSWORD = "tester", "p@ss/w0rd-of-the-tests"


@dataclass
class Database:
    driver: str
    port: int
    name: str

    @property
    def connection(self):
        """For a manifest, on a server that has DB_PASSWORD."""
        place = {"host": "127.0.0.1", "port": self.port, "database": self.name}
        return {
            "driver": self.driver,
            **place,
            "auth": {"user": USER, "password": "${DB_PASSWORD}"},
        }

    def connect(self):
        login = {"host": "127.0.0.1", "port": self.port, "user": USER, "password": PASSWORD}
        if self.driver == "postgresql":
            return psycopg.connect(**login, dbname=self.name, autocommit=True)
        return pymysql.connect(**login, database=self.name, autocommit=True)

    def run(self, *statements):
        """The rows of the last one."""
        with self.connect() as connection, connection.cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)
            return list(cursor.fetchall()) if cursor.description else None

    def is_up(self):
        try:
            return self.run("SELECT 1")
        except (psycopg.Error, pymysql.Error):
            return False


@contextlib.contextmanager
def postgresql():
    initdb = _program("initdb", "/usr/lib/postgresql/*/bin")
    database = Database("postgresql", free_port(), "postgres")
    with _folder() as (folder, account):
        (folder / "password").write_text(PASSWORD)
        setup = [initdb, "-D", "data", "-U", USER, "--pwfile=password", "-A", "scram-sha-256"]
        _set_up([*setup, "--no-sync", "-E", "UTF8", "--locale=C"], folder, account)
        start = [initdb.with_name("postgres"), "-D", "data", "-h", "127.0.0.1", "-k", "", "-F"]
        with _running(
            [*start, "-p", str(database.port)], folder, account, database, signal.SIGQUIT
        ):
            yield database


@contextlib.contextmanager
def mariadb():
    server = _program("mariadbd", "/usr/sbin")
    database = Database("mysql", free_port(), "shop")
    with _folder() as (folder, account):
        common = ["--no-defaults", f"--datadir={folder}/data", "--innodb-log-file-size=4M"]
        _set_up([_program("mariadb-install-db"), *common, "--skip-test-db"], folder, account)
        (folder / "start.sql").write_text(
            f"CREATE DATABASE shop CHARACTER SET utf8mb4;\n"
            f"GRANT ALL ON *.* TO '{USER}'@'127.0.0.1' IDENTIFIED BY '{PASSWORD}';\n"
        )
        start = [server, *common, "--bind-address=127.0.0.1", f"--port={database.port}"]
        start += [
            f"--socket={folder}/socket",
            f"--init-file={folder}/start.sql",
            "--skip-name-resolve",
        ]
        with _running(start, folder, account, database, signal.SIGKILL):
            yield database


def _program(name, *folders):
    places = [os.environ["PATH"], *(found for each in folders for found in glob.glob(each))]
    return Path(shutil.which(name, path=os.pathsep.join(places)) or missing(name)).resolve()


@contextlib.contextmanager
def _folder():
    """Neither server runs as root, and nobody else may enter pytest's own folders."""
    with tempfile.TemporaryDirectory(prefix="strata-database-") as folder:
        account = {}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
        yield Path(folder), account


def _set_up(command, folder, account):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, **account)
    assert done.returncode == 0, done.stdout + done.stderr


@contextlib.contextmanager
def _running(command, folder, account, database, stop):
    log = folder / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, stdout=output, stderr=output, **account) as process,
    ):
        try:
            eventually(lambda: process.poll() is not None or database.is_up(), "the database")
            assert process.poll() is None, log.read_text()
            yield
        finally:
            process.send_signal(stop)
