import pytest

from fixtures.database_servers import PASSWORD, MariaDb, PostgreSql, Sqlite, run_database_server


@pytest.fixture(autouse=True)
def _password(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", PASSWORD)


@pytest.fixture(scope="session")
def postgresql():
    with run_database_server(PostgreSql) as server:
        yield server


@pytest.fixture(scope="session")
def mariadb():
    with run_database_server(MariaDb) as server:
        yield server


@pytest.fixture
def sqlite(tmp_path):
    return Sqlite(tmp_path / "meta data.db")


@pytest.fixture(params=["postgresql", "mariadb"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["sqlite", "postgresql", "mariadb"])
def db(request):
    return request.getfixturevalue(request.param)
