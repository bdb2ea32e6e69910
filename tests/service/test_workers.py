"""An API without a worker, and two workers, on PostgreSQL."""

import zipfile
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from tests.support import tiny
from tests.support.service import Postgres, Server, Worker, processes_of, until

pytestmark = pytest.mark.skipif(not Postgres().program, reason="needs PostgreSQL")


@pytest.fixture(scope="module")
def site(new_folder, data, ir):
    folder = new_folder()
    with Postgres() as database:
        shared = (folder, "--database-url", database.url)
        with (
            Server(*shared, "--no-worker") as server,
            Worker(*shared, "--label", "avx2") as labelled,
            Worker(*shared) as plain,
        ):
            request = server.request(data, ir)
            workers = {"labelled": labelled, "plain": plain}
            yield SimpleNamespace(database=database, server=server, client=server.client, request=request, **workers)


def test_a_label_chooses_the_worker_and_a_busy_worker_takes_no_second_job(site):
    client = site.client
    unserved, first, second = (client.submit(**site.request, worker_label=each).id for each in ("arm", "avx2", "avx2"))
    site.server.catch_in(first, "Loading the model")
    assert client.job(first).worker == site.labelled.name != site.plain.name
    assert "otx_opt_workers 2.0" in site.server.http.get("/metrics").text
    for _ in range(4):  # both workers are offered these
        job_id = client.submit(**site.request).id
        assert until(lambda job_id=job_id: client.job(job_id).worker) == site.plain.name
        client.cancel(job_id)
    assert [client.job(each).state for each in (unserved, second)] == ["queued", "queued"]
    client.cancel(first)
    assert until(lambda: client.job(second).worker) == site.labelled.name
    for each in (unserved, second):
        client.cancel(each)


def test_a_job_outlasts_a_restart_and_an_outage_of_the_database(site):
    server, job_id = site.server, site.client.submit(**site.request).id
    process = server.catch_in(job_id, "Loading the model")
    site.database.stop()
    site.database.start()
    assert site.client.job(job_id).state == "running"
    assert processes_of(job_id) == [process]

    site.database.stop()
    assert [server.http.get(path).status_code for path in ("/healthz", "/v1/jobs")] == [503, 503]
    until(lambda: not processes_of(job_id), seconds=30, pause=0.2)
    site.database.start()
    assert site.client.wait(job_id).state == "succeeded"


def test_a_dead_workers_job_is_taken_over(site):
    client, job_id = site.client, site.client.submit(**site.request).id
    site.server.catch_in(job_id, "Calibrating").resume()
    dead, other = sorted((site.labelled, site.plain), key=lambda each: each.name != client.job(job_id).worker)
    dead.kill()
    until(lambda: not processes_of(job_id), seconds=10)
    until(lambda: client.job(job_id).worker == other.name, seconds=60, pause=0.5)
    assert client.wait(job_id).state == "succeeded"
    assert site.server.log_of(job_id).count("Scoring the original") == 1


def test_data_of_format_1_is_migrated_in_postgresql_too(tmp_path):
    with Postgres() as database, zipfile.ZipFile(tiny.ROOT / "tests/stored/service-1.zip") as archive:
        archive.extractall(tmp_path / "data")
        stored, tables = sa.create_engine(f"sqlite:///{tmp_path}/data/service.sqlite"), sa.MetaData()
        sa.event.listen(tables, "column_reflect", lambda _, __, column: column.update(type=column["type"].as_generic()))
        tables.reflect(stored, only=lambda name, _: name.startswith("otx_opt"))
        with stored.connect() as source, sa.create_engine(database.url).begin() as target:
            tables.create_all(target)
            for table in tables.sorted_tables:
                for row in source.execute(table.select()):
                    target.execute(table.insert().values(row._asdict()))
                if "number" in table.c:
                    target.execute(sa.select(sa.func.setval(f"{table.name}_number_seq", sa.func.max(table.c.number))))
        with Server(tmp_path / "data", "--database-url", database.url, "--no-worker", "--keep-days", 36500) as server:
            waiting, finished = server.client.jobs()
            assert (waiting.state, finished.drop) == ("queued", server.client.job(finished.id).report.drop)
            assert server.client.cancel(waiting.id).state == "cancelled"
        assert "could not be deleted" not in server.log.read_text()
