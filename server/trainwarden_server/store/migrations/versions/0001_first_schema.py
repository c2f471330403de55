"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

KEY = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "counters",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("value", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "deleted_runs",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("deleted_at", sa.Double(), nullable=False),
        sa.Column("last_start_time", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "runs",
        sa.Column("key", KEY, nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("project", sa.Text(), nullable=False),
        sa.Column("user", sa.Text(), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("attempt", sa.BigInteger()),
        sa.Column("lead", sa.BigInteger()),
        sa.Column("world_size", sa.Integer(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("phase", sa.Text(), nullable=False),
        sa.Column("severity", sa.Text()),
        sa.Column("last_step", sa.Integer(), nullable=False),
        sa.Column("total_steps", sa.Integer()),
        sa.Column("latest", sa.Text()),
        sa.Column("placements", sa.Text(), nullable=False),
        sa.Column("started_at", sa.Double(), nullable=False),
        sa.Column("last_step_at", sa.Double()),
        sa.Column("heard_at", sa.Double(), nullable=False),
        sa.Column("ended_at", sa.Double()),
        sa.Column("watched", sa.Boolean(), nullable=False),
        sa.Column("patience", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("key"),
        sa.UniqueConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_runs_status", "runs", ["status"])
    op.create_table(
        "uptime",
        sa.Column("key", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("listening_since", sa.Double(), nullable=False),
        sa.Column("checked_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_table(
        "attempts",
        sa.Column("key", KEY, nullable=False),
        sa.Column("run", KEY),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("start_time", sa.Double(), nullable=False),
        sa.Column("resumed_from", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(["run"], ["runs.key"], ondelete="SET NULL"),
        sa.PrimaryKeyConstraint("key"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_attempts_run", "attempts", ["run"])
    op.create_table(
        "notifications",
        sa.Column("id", KEY, nullable=False),
        sa.Column("run", sa.Text(), nullable=False),
        sa.Column("finding", sa.Text(), nullable=False),
        sa.Column("destination", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["run"], ["runs.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_notifications_due_at", "notifications", ["due_at"])
    op.create_index("ix_notifications_run", "notifications", ["run"])
    op.create_table(
        "findings",
        sa.Column("key", KEY, nullable=False),
        sa.Column("run", KEY, nullable=False),
        sa.Column("attempt", KEY, nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("check", sa.Text(), nullable=False),
        sa.Column("severity", sa.Text(), nullable=False),
        sa.Column("adapter", sa.Text()),
        sa.Column("resolved", sa.Boolean(), nullable=False),
        sa.Column("opened_at", sa.Double(), nullable=False),
        sa.Column("acknowledged_at", sa.Double()),
        sa.Column("acknowledged_reason", sa.Text()),
        sa.Column("finding", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["attempt"], ["attempts.key"], ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["run"], ["runs.key"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("key"),
        sa.UniqueConstraint("attempt", "digest"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_findings_run_resolved", "findings", ["run", "resolved"])
    op.create_table(
        "journals",
        sa.Column("key", KEY, nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("run", KEY, nullable=False),
        sa.Column("attempt", KEY, nullable=False),
        sa.Column("rank", sa.Integer(), nullable=False),
        sa.Column("heard_at", sa.Double(), nullable=False),
        sa.Column("followed_bytes", sa.BigInteger(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["attempt"], ["attempts.key"], ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["run"], ["runs.key"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("key"),
        sa.UniqueConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_journals_attempt", "journals", ["attempt"])
    op.create_index("ix_journals_run", "journals", ["run"])
    op.create_table(
        "rank_findings",
        sa.Column("attempt", KEY, nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("journal", sa.BigInteger(), nullable=False),
        sa.Column("seq", sa.Integer(), nullable=False),
        sa.Column("finding", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["attempt"], ["attempts.key"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("attempt", "digest", "journal"),
    )
    op.create_table(
        "rollups",
        sa.Column("attempt", KEY, nullable=False),
        sa.Column("span", sa.Integer(), nullable=False),
        sa.Column("first", sa.Integer(), nullable=False),
        sa.Column("series", sa.LargeBinary(), nullable=False),
        sa.Column("tensors", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["attempt"], ["attempts.key"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("attempt", "span", "first"),
    )
    op.create_table(
        "steps",
        sa.Column("attempt", KEY, nullable=False),
        sa.Column("step", sa.Integer(), nullable=False),
        sa.Column("journal", sa.BigInteger(), nullable=False),
        sa.Column("tensor_list", sa.BigInteger()),
        sa.Column("summary", sa.LargeBinary(), nullable=False),
        sa.Column("norms", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["attempt"], ["attempts.key"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("attempt", "step"),
    )
    op.create_table(
        "headers",
        sa.Column("journal", KEY, nullable=False),
        sa.Column("header", sa.Text(), nullable=False),
        sa.Column("unchecked", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["journal"], ["journals.key"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("journal"),
    )
    op.create_table(
        "layouts",
        sa.Column("journal", KEY, nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("tracked", sa.Integer(), nullable=False),
        sa.Column("tensor_list", sa.BigInteger(), nullable=False),
        sa.Column("placements", sa.Text(), nullable=False),
        sa.Column("record", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["journal"], ["journals.key"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("journal", "number"),
    )
