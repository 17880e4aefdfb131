"""Mounts of local folders, and of S3 as moto serves it."""

import getpass
import shutil
import threading
import uuid

import pytest

from tests.support.clouds import AWS_KEY, AWS_SECRET, NO_REAL_CLOUDS, json_service
from tests.support.folders import contents
from tests.support.kernels import missing
from tests.support.notebook_files import write_ipynb
from tests.support.server import eventually, free_port, proxy_headers
from tests.support.sql import everything_kept, failure, in_sqlite, rows, sql

FILES = "filter(type(data).is_file, data.rglob('*'))"
LIST = f"print(*sorted(f'{{p.relative_to(data)}}={{p.read_text()}}' for p in {FILES}))"


class Bucket:
    def __init__(self, aws):
        self.name, self.url, self.client = uuid.uuid4().hex, aws.url, aws.client("s3")
        self.client.create_bucket(Bucket=self.name)

    def put(self, objects):
        for key, text in objects.items():
            self.client.put_object(Bucket=self.name, Key=key, Body=text.encode())

    def objects(self):
        listed = self.client.list_objects_v2(Bucket=self.name).get("Contents", ())
        return {
            each["Key"]: self.client.get_object(Bucket=self.name, Key=each["Key"])["Body"]
            .read()
            .decode()
            for each in listed
        }

    def mount(self, prefix="in", name="data", **keys):
        options = {"endpoint_url": self.url, "key": AWS_KEY, "secret": "${AWS_SECRET_ACCESS_KEY}"}
        return {"name": name, "uri": f"s3://{self.name}/{prefix}", "options": options, **keys}


@pytest.fixture
def bucket(aws):
    return Bucket(aws)


def copies(nb):
    """Each mirrored file's name, and what changes when it is fetched again."""
    found = nb.path.glob(".strata/mounts/*/copy/**/*.txt")
    return {path.name: path.stat().st_ctime_ns for path in found}


def test_a_bucket_is_fetched_on_first_use_and_only_where_it_changed(notebook, bucket, tally):
    bucket.put({"in/a.txt": "1", "in/deep/é [x].txt": "2", "in/gone.txt": "3", "inner.txt": "no"})
    cells = {
        "other": "print('no use for it')",
        "define": f"def listing():\n    {LIST}",
        "call": tally.source + "listing()",
        "path": "file = data / 'a.txt'",
        "read": "print(file.read_text())",
    }
    nb = notebook(cells, mounts=[bucket.mount()])
    nb.run("other")
    assert not copies(nb)

    socket = nb.connect()
    result = nb.run("call")
    assert (result["stdout"], result["displays"]) == ("a.txt=1 deep/é [x].txt=2 gone.txt=3\n", [])
    assert "Fetching data: 0 of 3 files" in str(socket.expect("cell_display"))
    assert nb.run("read")["stdout"] == "1\n"
    assert nb.run("call")["cache_hit"] and nb.run("read")["cache_hit"]

    before = copies(nb)
    bucket.put({"in/a.txt": "9", "in/new.txt": "4"})
    bucket.client.delete_object(Bucket=bucket.name, Key="in/gone.txt")
    assert nb.run("read")["stdout"] == "9\n"
    assert nb.run("call")["stdout"] == "a.txt=9 deep/é [x].txt=2 new.txt=4\n"
    assert copies(nb)["é [x].txt"] == before["é [x].txt"]
    assert nb.run("other")["cache_hit"] and tally.count == 2

    shutil.rmtree(nb.path / ".strata" / "mounts")
    assert nb.run("read", mode="rerun")["stdout"] == "9\n"
    assert AWS_SECRET.encode() not in everything_kept(nb)


def test_a_pinned_bucket_is_not_listed_again_and_one_object_is_a_file(notebook, bucket):
    bucket.put({"in/a.txt": "1", "table.csv": "x\n7\n"})
    mounts = [bucket.mount(pin="v1"), bucket.mount("table.csv", "table")]
    nb = notebook({"list": LIST, "q": sql("FROM read_csv(:table)", on=None)}, mounts=mounts)
    assert (nb.run("list")["stdout"], rows(nb, "q")) == ("a.txt=1\n", ["7"])
    assert nb.run("q")["cache_hit"]
    bucket.put({"in/a.txt": "2", "table.csv": "x\n8\n"})
    assert nb.run("list")["cache_hit"]
    assert (nb.run("list", mode="rerun")["stdout"], rows(nb, "q")) == ("a.txt=1\n", ["8"])
    nb.put("/mounts", mounts=[bucket.mount(pin="v2")])
    assert nb.run("list")["stdout"] == "a.txt=2\n"


def test_changes_are_uploaded_only_after_success(notebook, bucket):
    bucket.put({"out/keep.txt": "1", "out/old.txt": "2", "in/a.txt": "3"})
    cells = {
        "fail": "(out / 'half.txt').write_text('x')\n(out / 'keep.txt').unlink()\n1 / 0",
        "ro": "(data / 'a.txt').write_text('no')",
        "link": "(out / 'link').symlink_to('/etc/hostname')",
        "save": "(out / 'sub').mkdir(exist_ok=True)\n(out / 'sub/new.txt').write_text('4')\n"
        "(out / 'old.txt').unlink(missing_ok=True)\nlater = out / 'later.txt'\nprint('saved')",
        "later": "later.write_text('5');",
    }
    nb = notebook(cells, mounts=[bucket.mount("out", "out", mode="rw"), bucket.mount()])
    before = bucket.objects()
    assert "ZeroDivisionError" in failure(nb, "fail")
    assert "read-only" in failure(nb, "ro")
    assert "not a plain file" in failure(nb, "link")
    assert bucket.objects() == before
    saved = nb.run("save")
    assert (saved["stdout"], saved["displays"]) == ("saved\n", [])
    assert bucket.objects() == {"in/a.txt": "3", "out/keep.txt": "1", "out/sub/new.txt": "4"}
    assert nb.cell("save")["status"] == "ready"
    assert not nb.run("save")["cache_hit"]
    nb.run("later")
    assert bucket.objects()["out/later.txt"] == "5"


def test_object_names_stay_inside_the_mirror(notebook, bucket):
    odd = ["in/../../../../../escaped.txt", "in//rooted.txt", "in/./dot.txt", "in/" + "x" * 300]
    bucket.put(dict.fromkeys([*odd, "in/both", "in/both/a.txt"], "1") | {"in/folder/": ""})
    nb = notebook({"list": LIST}, mounts=[bucket.mount()])
    result = nb.run("list")
    assert result["stdout"] == "both/a.txt=1\n"
    assert "escaped.txt" in result["stderr"]
    assert [
        path.name
        for path in nb.server.root.rglob("*.txt")
        if nb.path in path.parents or path.name == "escaped.txt"
    ] == ["a.txt"]


def test_faults_name_the_cause_and_the_fix(notebook, bucket):
    mount = bucket.mount()
    with json_service(lambda request: (403, {})) as forbidding:
        mounts = {
            "Check the name of the bucket": mount | {"uri": "s3://no-such-bucket/in"},
            "and the network": mount
            | {"options": mount["options"] | {"endpoint_url": f"http://127.0.0.1:{free_port()}"}},
            "Check its credentials": mount
            | {"options": mount["options"] | {"endpoint_url": forbidding.url}},
            "${NO_TOKEN}, which is not set": mount
            | {"options": mount["options"] | {"token": "${NO_TOKEN}"}},
            "there is no folder": {"name": "data", "uri": "file:///no/such/folder"},
            "a uri starts with": {"name": "data", "uri": "ftp://127.0.0.1/x"},
        }
        nb = notebook(
            {f"c{i}": {"source": LIST, "mounts": [m]} for i, m in enumerate(mounts.values())}
        )
        for number, advice in enumerate(mounts):
            error = failure(nb, f"c{number}")
            assert advice in error and AWS_SECRET not in error


def test_a_server_error_is_retried_and_a_key_need_list_only_its_prefix(notebook, bucket):
    faults = [(500, b"<Error><Code>InternalError</Code></Error>")]

    def s3(request):
        if request.command == "HEAD":
            return 404, b""
        if request.query.get("prefix") != "in/":
            return 403, b"<Error><Code>AccessDenied</Code></Error>"
        return faults.pop() if faults else (200, b"<ListBucketResult></ListBucketResult>")

    mount = bucket.mount()
    with json_service(s3) as service:
        mount["options"]["endpoint_url"] = service.url
        assert notebook({"list": LIST}, mounts=[mount]).run("list")["stdout"] == "\n"


def test_a_fetch_that_hangs_can_be_cancelled(notebook, bucket):
    bucket.put({"in/a.txt": "1"})
    mount, released = bucket.mount(), threading.Event()
    with json_service(lambda request: (released.wait(), (403, {}))[1]) as silent:
        hanging = mount | {"options": mount["options"] | {"endpoint_url": silent.url}}
        nb = notebook({"hang": {"source": LIST, "mounts": [hanging]}, "list": LIST}, mounts=[mount])
        socket = nb.connect()
        try:
            socket.send("cell_execute", cell_id="hang")
            eventually(lambda: silent.requests, "the listing to start")
            socket.send("cell_cancel", cell_id="hang")
            assert socket.expect("run_finished")["cancelled"]
        finally:
            released.set()
    assert nb.run("list")["stdout"] == "a.txt=1\n"


def test_a_bucket_that_cannot_be_checked_is_no_hit(notebook, bucket):
    bucket.put({"in/a.txt": "1"})
    nb = notebook({"list": LIST}, mounts=[bucket.mount()])
    nb.run("list")
    bucket.client.delete_object(Bucket=bucket.name, Key="in/a.txt")
    bucket.client.delete_bucket(Bucket=bucket.name)
    assert "bucket" in failure(nb, "list")


def test_a_read_only_folder_is_not_written_to(notebook, tmp_path):
    folder = tmp_path / "my data"
    folder.mkdir()
    (folder / "a.txt").write_text("1")
    attempts = [
        "(data / 'a.txt').write_text('2')",
        "open(data / 'b.txt', 'a')",
        "(data / 'a.txt').unlink()",
        "(data / 'a.txt').rename('taken.txt')",
        "(data / 'sub').mkdir()",
        "import shutil; shutil.rmtree(data)",
        "held.write_text('2')",
    ]
    cells = {"hold": "held = data / 'a.txt'"}
    cells["fine"] = "import shutil\ndata.mkdir(exist_ok=True)\nshutil.copytree(data, 'copy')"
    cells["rw"] = f"# @mount data {folder.as_uri()} rw\n(data / 'c.txt').write_text('3')"
    # Last, because a cell that uses a folder waits for those above that would change it.
    cells |= {f"c{i}": each for i, each in enumerate(attempts)}
    nb = notebook(cells, mounts=[{"name": "data", "uri": folder.as_uri()}])
    for number in range(len(attempts)):
        assert "Mount data is read-only" in failure(nb, f"c{number}")
    nb.run("fine")
    assert [nb.run("rw")["cache_hit"] for _ in range(2)] == [False, False]
    assert contents(folder) == {"a.txt": b"1", "c.txt": b"3"}


def test_a_native_reader_sees_changes_and_a_pinned_project_hides_none_of_the_notebooks(
    server, notebook, tmp_path
):
    (tmp_path / "part-1.csv").write_text("x\n1\n")
    (tmp_path / "note").write_text("")
    cells = {
        "native": "import duckdb\n(data / 'note').read_text()\n"
        "print(duckdb.sql(f\"FROM '{data}/part-{2 - 1}.csv'\").fetchall())",
        "own": "project.exists()\nopen('log.txt', 'w').close()\nprint(open('own.txt').read())",
    }
    project = {"name": "project", "uri": server.storage.as_uri(), "pin": "v1"}
    nb = notebook(cells, mounts=[{"name": "data", "uri": tmp_path.as_uri()}, project])
    for text in ("1", "22"):
        (tmp_path / "part-1.csv").write_text(f"x\n{text}\n")
        (nb.path / "own.txt").write_text(text)
        assert [nb.run(cell)["stdout"] for cell in cells] == [f"[({text},)]\n", f"{text}\n"]
        assert all(nb.run(cell)["cache_hit"] for cell in cells)


def test_a_tenant_reaches_only_what_its_cells_could(
    start_server, service_mode, aws, bucket, tmp_path
):
    if not shutil.which("bwrap"):
        missing("bwrap")
    bucket.put({"in/a.txt": "1"})
    (tmp_path / "private.txt").write_text("the operator's")
    in_sqlite(tmp_path / "private.db", "CREATE TABLE t (x)")
    allowed = "AWS_EC2_METADATA_DISABLED,SHARED_SECRET"
    server = start_server(
        **service_mode, **NO_REAL_CLOUDS, SHARED_SECRET=AWS_SECRET, DB_PASSWORD="the operator's",
        STRATA_NOTEBOOK_HARNESS_ENV_ALLOWLIST=allowed,
        STRATA_NOTEBOOK_LOCAL_PORTS=aws.url.rpartition(":")[2],
    )  # fmt: skip
    mount = bucket.mount()
    cells = {
        "file": {"source": LIST, "mounts": [{"name": "data", "uri": tmp_path.as_uri()}]},
        "variable": {"source": LIST, "mounts": [mount]},
        "shared": {
            "source": LIST,
            "mounts": [mount | {"options": mount["options"] | {"secret": "${SHARED_SECRET}"}}],
        },
        "database": sql("SELECT * FROM t"),
        "login": sql("SELECT 1", on="login"),
        "frames": sql("SELECT 1", on=None),
    }
    connections = {
        "db": {"driver": "sqlite", "path": str(tmp_path / "private.db")},
        "login": {
            "driver": "postgresql",
            "host": "127.0.0.1",
            "port": free_port(),
            "auth": {"password": "${DB_PASSWORD}"},
        },
    }
    nb = server.open(
        server.write(cells, under="acme", connections=connections), proxy_headers("ann", "acme")
    )
    assert "there is no folder" in failure(nb, "file")
    assert "${AWS_SECRET_ACCESS_KEY}, which is not set" in failure(nb, "variable")
    assert nb.run("shared")["stdout"] == "a.txt=1\n"
    assert nb.run("shared")["cache_hit"]
    assert "there is no file" in failure(nb, "database")
    assert nb.request("GET", "/connections/db/schema").status_code == 502
    assert "${DB_PASSWORD}, which is not set" in failure(nb, "login")
    assert rows(nb, "frames") == ["1"]


def test_a_shared_folder_that_the_server_may_not_check_is_no_hit(
    start_server, service_mode, tmp_path
):
    server = start_server(**service_mode, STRATA_NOTEBOOK_HARNESS_USER=getpass.getuser())
    path = server.write(
        {"list": LIST}, under="acme", mounts=[{"name": "data", "uri": tmp_path.as_uri()}]
    )
    nb = server.open(path, proxy_headers("ann", "acme"))
    for text in "12":
        (tmp_path / "a.txt").write_text(text)
        assert nb.run("list")["stdout"] == f"a.txt={text}\n"
        assert nb.cell("list")["status"] == "ready"


def test_a_fault_does_not_repeat_a_signature_in_the_uri(notebook, bucket):
    mount = bucket.mount() | {"uri": "s3://no-such-bucket/in?sig=hunter2"}
    error = failure(notebook({"a": "print(data)"}, mounts=[mount]), "a")
    assert ("no-such-bucket" in error, "hunter2" in error) == (True, False)


def test_a_notebook_that_is_one_file_follows_its_bucket(server, bucket):
    bucket.put({"in/a.txt": "1"})
    nb = server.open(write_ipynb(server.storage / "mounted/a.ipynb", {"a": LIST}))
    nb.put("/mounts", mounts=[bucket.mount()])
    assert nb.run("a")["stdout"] == "a.txt=1\n"
    assert nb.run("a")["cache_hit"]
    bucket.put({"in/a.txt": "2"})
    assert nb.run("a")["stdout"] == "a.txt=2\n"
    assert list(nb.path.parent.glob(".strata/a.ipynb/mounts/*/copy/in/a.txt"))
    nb.close()
