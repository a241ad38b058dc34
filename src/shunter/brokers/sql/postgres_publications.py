"""Working in a database that has a publication, such as the `FOR ALL TABLES` of Debezium.

PostgreSQL refuses to update or delete the rows of a published table that has neither a primary key nor
another replica identity. Giving one changes no column, so the tables keep their version.
"""

from __future__ import annotations

from shunter.brokers.sql.database import Session

_WITHOUT_KEY = ["meta", "lengths"]
_LACKING = """
    SELECT relname FROM pg_class
    WHERE relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = :schema)
        AND relname::text IN :tables AND relreplident = 'd'"""
_PUBLISHED = """
    AND EXISTS (SELECT FROM pg_publication_tables WHERE schemaname = :schema AND tablename = relname)"""


def _lacking(session: Session, schema: str, tables: list[str], also: str = "") -> list[str]:
    names = [f"shunter_{table}" for table in tables]
    return [name for (name,) in session.rows(_LACKING + also, schema=schema, tables=names)]


def lacks_identity(session: Session, schema: str) -> bool:
    return bool(_lacking(session, schema, _WITHOUT_KEY))


def give_identity(session: Session, schema: str) -> None:
    """Give a replica identity to each table that needs one, if this role owns it."""
    for table in _lacking(session, schema, _WITHOUT_KEY, " AND pg_has_role(relowner, 'USAGE')"):
        session.run(f"ALTER TABLE {table} REPLICA IDENTITY FULL")


def would_refuse(session: Session, schema: str, statement: str) -> bool:
    """Whether to leave out a statement until the tables' owner has given them an identity.

    A length is the sum of its rows, and is measured anew when a channel is made. So deleting the rows
    only saves time, and all else works without it.
    """
    return statement.startswith("DELETE FROM shunter_lengths") and bool(
        _lacking(session, schema, ["lengths"], _PUBLISHED)
    )


def is_published(session: Session, schema: str) -> bool:
    """Whether a table that lacks an identity is in a publication."""
    return bool(_lacking(session, schema, _WITHOUT_KEY, _PUBLISHED))
