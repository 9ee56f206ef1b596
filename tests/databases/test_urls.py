import sys

import pytest

import reshelve
from reshelve.databases.database import Database
from reshelve.options.credentials import SecretUrl
from reshelve_stages import Sql

pytestmark = pytest.mark.quick


def build_database(url, query="SELECT 1", **options):
    return Database(Sql(url=url, query=query, **options))


@pytest.mark.parametrize(
    ("url", "driver", "parts", "parameters"),
    [
        (
            "jdbc:sqlserver://localhost:1433;encrypt=false;databaseName=Objdemo",
            "com.microsoft.sqlserver.jdbc.SQLServerDriver",
            (None, None, "localhost", 1433, "Objdemo"),
            {"Encrypt": "no"},
        ),
        (
            "jdbc:sqlserver://db\\one;user=a@b;password={x;}}@y};encrypt=strict;"
            "trustServerCertificate=false;",
            None,
            ("a@b", "x;}@y", "db\\one", None, None),
            {"Encrypt": "strict", "TrustServerCertificate": "no"},
        ),
        (
            "mssql+pyodbc://u:p@db/name?driver=ODBC+Driver+18+for+SQL+Server&Encrypt=yes",
            None,
            ("u", "p", "db", None, "name"),
            {"Encrypt": "yes"},
        ),
        (
            "jdbc:oracle:thin:@dos1029ecm01.eng12.ocl:1521:ora",
            "oracle.jdbc.driver.OracleDriver",
            (None, None, "dos1029ecm01.eng12.ocl", 1521, "ora"),
            {},
        ),
        (
            'jdbc:oracle:thin:u/"p@1"@tcps://db:2484/sales?ssl_server_dn_match=true',
            "oracle.jdbc.OracleDriver",
            ("u", "p@1", None, None, None),
            {"dsn": "tcps://db:2484/sales?ssl_server_dn_match=true"},
        ),
    ],
)
def test_sql_server_and_oracle_urls_are_parsed(url, driver, parts, parameters):
    parsed_url = build_database(url, driver=driver).url
    assert (
        parsed_url.username,
        parsed_url.password,
        parsed_url.host,
        parsed_url.port,
        parsed_url.database,
    ) == parts
    assert dict(parsed_url.query) == parameters


@pytest.mark.parametrize(
    ("url", "mode"),
    [
        ("jdbc:postgresql://db/x?ssl=true", "verify-full"),
        ("jdbc:postgresql://db/x?ssl=true&sslmode=require", "require"),
        ("postgresql+psycopg2://db/x?sslmode=verify-ca", "verify-ca"),
        ("jdbc:mysql://db/x?serverTimezone=UTC", "preferred"),
        ("jdbc:mysql://db/x?useSSL=false", "disabled"),
        ("jdbc:mysql://db/x?useSSL=true", "required"),
        ("jdbc:mysql://db/x?useSSL=true&verifyServerCertificate=true", "verify_ca"),
        ("jdbc:mysql://db/x?sslMode=VERIFY_IDENTITY", "verify_identity"),
        ("jdbc:mariadb://db/x?useSsl=true", "verify_identity"),
        ("jdbc:mariadb://db/x?useSsl=true&trustServerCertificate=true", "required"),
        ("jdbc:mariadb://db/x?sslMode=verify-full", "verify_identity"),
        ("mysql+pymysql://db/x?ssl_ca=ca.pem&ssl_check_hostname=false", "verify_ca"),
        ("mysql://db/x?ssl_disabled=false", "preferred"),
    ],
)
def test_url_parameters_determine_tls_mode(url, mode):
    url_parameters = build_database(url).url.query
    assert url_parameters.get("sslmode", url_parameters.get("ssl_mode")) == mode


@pytest.mark.parametrize(
    ("url", "expected_message"),
    [
        ("jdbc:sqlserver://db;password=hush;trustStore=a.jks", '"trustStore" is not supported'),
        ("jdbc:sqlserver://db;password=hush;encrypt=maybe", "true or false"),
        ("jdbc:postgresql://db/x?password=hush&sslfactory=a.B", '"sslfactory" is not supported'),
        ("jdbc:mysql://db/x?password=hush&sslMode=strong", "must be one of"),
        ("jdbc:oracle:thin:u/hush@db/x?oracle.net.encryption_client=REQUIRED", "not supported"),
        ("jdbc:db2://db/x:password=hush;", 'unknown database type "db2"'),
        ("postgresql://u:a@hush@db/x", "more than one @"),
        ("postgresql://u:hush/x", "invalid URL"),
        ("jdbc:sqlite::memory:", "missing file path"),
    ],
)
def test_invalid_or_unsupported_url_is_refused_without_showing_password(url, expected_message):
    with pytest.raises(reshelve.Refused, match=expected_message) as exc_info:
        build_database(url)
    assert "hush" not in str(exc_info.value)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql://u:p@ss@db/x", "postgresql://u:***@db/x"),
        ("jdbc:mysql://db:3306/x?password=p@s;s&a=1", "jdbc:mysql://db:3306/x?password=***&a=1"),
        ("jdbc:sqlserver://db:1;password=p@s&s;a=1", "jdbc:sqlserver://db:1;password=***;a=1"),
        ("jdbc:sqlserver://db; password = {p:}};@s}", "jdbc:sqlserver://db; password = ***"),
        ("jdbc:oracle:thin:u/pass@db:1:x", "jdbc:oracle:thin:u/***@db:1:x"),
    ],
)
def test_url_string_masks_password(url, expected):
    assert str(SecretUrl(url)) == expected


def test_missing_driver_is_refused_with_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "oracledb", None)
    with (
        pytest.raises(reshelve.Refused, match=r'pip install "\.\[oracle\]"'),
        build_database("oracle://127.0.0.1/x").create_session(),
    ):
        pass


def test_sql_server_refuses_second_statement_without_semicolon():
    assert build_database("mssql://db", "SELECT [delete] FROM t").query.get_column_tables(1) == [
        "t"
    ]
    with pytest.raises(reshelve.Refused, match="DELETE is not allowed"):
        build_database("mssql://db", "SELECT 1 AS n DELETE FROM t COMMIT")
