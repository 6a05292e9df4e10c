"""What the released database gains when it is opened."""

from dataclasses import replace

import sqlalchemy as sa

from tests.api import samples
from tests.api.test_released_database import ANSWERS, install
from whale.store import database, listings, queries, tables


def test_its_rows_equal_those_that_are_stored_today(tmp_path, database_url):
    install(tmp_path, database_url if database_url.startswith("postgres") else None)
    fixed = replace(samples.profile(), id="a" * 16, fixed_batch=True)
    with sa.create_engine(database_url, poolclass=sa.NullPool).begin() as connection:
        old = sa.MetaData()
        old.reflect(connection)
        document = fixed.to_dict()
        ops = enumerate(zip(document["graph"].pop("ops"), fixed.op_rows(), strict=True))
        first = connection.execute(old.tables["profiles"].select()).mappings().first()
        connection.execute(old.tables["profiles"].insert(), {**first, "id": fixed.id, "document": document})
        rows = [{"profile_id": fixed.id, "position": at, "document": op, **row} for at, (op, row) in ops]
        connection.execute(old.tables["ops"].insert(), rows)

    for summary in ANSWERS["/v1/plans"]["items"]:
        queries.save_plan(replace(queries.load_plan(summary["id"]), id="new" + summary["id"][3:]))
        upgraded, fresh = listings.plan(summary["id"]), listings.plan("new" + summary["id"][3:])
        for name in ("profile", "precision", "runtime", "attention", "seq_len"):
            assert upgraded[name] == fresh[name]
        assert (upgraded["aim"] or {}).items() <= (fresh["aim"] or {}).items()
    assert listings.plans("float32 tensorflow standard", listings.Window(9, 0)).total >= 2

    for profile_id, batch_size in ((first["id"], None), (fixed.id, fixed.graph.batch_size)):
        upgraded, profile = listings.profile(profile_id), queries.load_profile(profile_id)
        assert upgraded["fixed_batch_size"] == batch_size
        assert (upgraded["precision"], upgraded["trainable_parameters"]) == ("float32", profile.trainable_parameters)

    with database.transaction() as connection:
        attempts = connection.execute(sa.select(tables.job_attempts)).all()
    ended = {(job["id"], 1, job["status"], job["error"], job["steps_done"]) for job in ANSWERS["/v1/jobs"]["items"]}
    assert {(row.job_id, row.number, row.status, row.cause, row.to_step) for row in attempts} == ended
