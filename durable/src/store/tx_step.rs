//! The statements around a tx step's body, on the step's own connection.

use std::time::Duration;

use sqlx::postgres::PgDatabaseError;
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, PgTransaction};

use super::columns::Columns;
use super::fault::is_unique_violation;
use super::{Schema, StepOutput, StepWrite, interval, sqlstate};
use crate::model::{Fence, Isolation};

/// Whether [`begin`] found the fence stale.
pub(crate) fn is_lost(error: &sqlx::Error) -> bool {
    sqlstate(error).is_some_and(|code| code == "DR001")
}

/// Whether [`record`] or [`check`] found that the body had ended the fenced transaction.
pub(crate) fn was_ended(error: &sqlx::Error) -> bool {
    sqlstate(error).is_some_and(|code| code == "34000")
}

/// Whether [`record`] or [`check`] found that one of the body's statements had failed.
pub(crate) fn was_aborted(error: &sqlx::Error) -> bool {
    sqlstate(error).is_some_and(|code| code == "25P02")
}

/// Whether [`record`] lacked a privilege, which can happen if the step's body has switched to another role.
pub(crate) fn was_forbidden(error: &sqlx::Error) -> bool {
    sqlstate(error).is_some_and(|code| code == "42501")
}

/// Whether [`record_batch`] found that a key has a checkpoint already.
pub(crate) fn was_recorded(error: &sqlx::Error) -> bool {
    is_unique_violation(error)
}

pub(crate) async fn role(tx: &mut PgConnection) -> sqlx::Result<String> {
    sqlx::query_scalar("SELECT pg_catalog.current_setting('role')").fetch_one(tx).await
}

/// Does `write` under `engine_role`, if one is given. The body's role is then restored, because its deferred triggers run at `COMMIT`.
pub(crate) async fn under_role<T>(
    tx: &mut PgConnection,
    engine_role: Option<&str>,
    write: impl AsyncFnOnce(&mut PgConnection) -> sqlx::Result<T>,
) -> sqlx::Result<T> {
    let Some(engine_role) = engine_role else { return write(tx).await };
    let body_role = role(tx).await?;
    set_role(tx, engine_role).await?;
    let written = write(tx).await?;
    set_role(tx, &body_role).await.map(|()| written)
}

/// Sets the role for the rest of the transaction.
async fn set_role(tx: &mut PgConnection, role: &str) -> sqlx::Result<()> {
    sqlx::query("SELECT pg_catalog.set_config('role', $1, true)").bind(role).execute(tx).await.map(drop)
}

/// Opens a tx step's transaction. It is fenced, carries the backend tag `tag`, and cannot commit without its
/// checkpoint: it declares a cursor that fails at `COMMIT` unless [`record`] has closed it.
pub(crate) async fn begin<'c>(
    connection: &'c mut PgConnection,
    schema: &Schema,
    fence: &Fence,
    isolation: Isolation,
    tag: i64,
) -> sqlx::Result<PgTransaction<'c>> {
    let (Fence { token, worker, .. }, hex_id) = (fence, hex(&fence.id));
    // The numbers are quoted so that their size does not decide their type, which `pg_stat_statements` tells statements apart by.
    let fenced = format!("SELECT {schema}.begin_tx_step_for(E'\\\\x{hex_id}', '{token}', '{worker}', '{tag}')");
    begin_with(connection, schema, isolation, &fenced).await
}

/// The same for a batch of steps of these runs, which are one worker's. If it waits for any lock for `lock_wait`, it fails.
pub(crate) async fn begin_batch<'c>(
    connection: &'c mut PgConnection,
    schema: &Schema,
    fences: &[&Fence],
    isolation: Isolation,
    tag: i64,
    lock_wait: Duration,
) -> sqlx::Result<PgTransaction<'c>> {
    let ids = fences.iter().map(|fence| hex(&fence.id)).collect::<Vec<_>>().join(",");
    let tokens = fences.iter().map(|fence| fence.token.to_string()).collect::<Vec<_>>().join(",");
    let (worker, millis) = (fences.first().map_or(0, |fence| fence.worker), lock_wait.as_millis());
    let fenced = format!("SELECT {schema}.begin_tx_batch('{ids}', '{{{tokens}}}', '{worker}', '{tag}', '{millis}ms')");
    begin_with(connection, schema, isolation, &fenced).await
}

/// The tokens of the runs that [`begin_batch`] could not fence, if that is why it failed.
pub(crate) fn not_held(error: &sqlx::Error) -> Option<Vec<i64>> {
    let error = error.as_database_error().filter(|_| is_lost(error))?.try_downcast_ref::<PgDatabaseError>()?;
    error.detail()?.split(',').map(|token| token.parse().ok()).collect()
}

async fn begin_with<'c>(
    connection: &'c mut PgConnection,
    schema: &Schema,
    isolation: Isolation,
    fenced: &str,
) -> sqlx::Result<PgTransaction<'c>> {
    let level = match isolation {
        Isolation::ReadCommitted => "READ COMMITTED",
        Isolation::RepeatableRead => "REPEATABLE READ",
        Isolation::Serializable => "SERIALIZABLE",
    };
    let sql = format!(
        "BEGIN ISOLATION LEVEL {level};
         {fenced};
         DECLARE durable_tx_step CURSOR WITH HOLD FOR SELECT {schema}.refuse_commit()"
    );
    connection.begin_with(AssertSqlSafe(sql)).await
}

fn hex(text: &str) -> String {
    text.bytes()
        .flat_map(|byte| [byte >> 4, byte & 15])
        .filter_map(|digit| char::from_digit(digit.into(), 16))
        .collect()
}

/// Writes the checkpoint. This is the transaction's last statement, so it fails if any earlier one did. Returns false
/// if the key has a checkpoint already.
///
/// `is_repeat` says that an earlier transaction of this attempt was interrupted. On Citus the step then commits in two
/// phases, because a one-phase commit does not report why it failed.
pub(crate) async fn record(
    tx: &mut PgConnection,
    schema: &Schema,
    step: &StepWrite,
    number: i64,
    output: &str,
    fingerprint: Option<i64>,
    is_repeat: bool,
) -> sqlx::Result<bool> {
    // `allow_commit` closes the cursor that `begin` declared, and either returns true or raises an error. It is called
    // inside the value of `seen` only so that it needs no statement of its own.
    let sql = "
        INSERT INTO durable.checkpoints
            (workflow_id, run_id, build, key, attempt, started_at, recorded_at, number, output, fingerprint, seen)
        VALUES ($1, $2, $3, $4, $5, durable.now() - $6, durable.now(), $7, $8::jsonb, $9,
                CASE WHEN durable.allow_commit('durable_tx_step', $11) THEN $10 END)
        ON CONFLICT DO NOTHING";
    sqlx::query(schema.sql(sql))
        .bind(&step.fence.id)
        .bind(step.fence.run_id)
        .bind(step.build())
        .bind(&*step.key)
        .bind(step.attempt())
        .bind(interval(step.took))
        .bind(number)
        .bind(output)
        .bind(fingerprint)
        .bind(step.seen)
        .bind(is_repeat)
        .execute(tx)
        .await
        .map(|done| done.rows_affected() > 0)
}

/// The same for a batch, which on Citus always commits in two phases. It fails if any of its keys [has a checkpoint](was_recorded).
pub(crate) async fn record_batch(
    tx: &mut PgConnection,
    schema: &Schema,
    outputs: &[StepOutput<'_>],
) -> sqlx::Result<()> {
    let sql = "
        SELECT FROM durable.store_outputs(
            CASE WHEN durable.allow_commit('durable_tx_step', true) THEN $1 END, $2, $3, $4, $5, $6, $7, $8, $9, $10)";
    let mut columns = Columns::default();
    columns.add_outputs(outputs)?;
    sqlx::query_with(schema.sql(sql), columns.into_arguments()).execute(tx).await.map(drop)
}

/// Checks, before a rollback, that this is still the fenced transaction and that none of its statements has failed. If
/// not, it fails with the error that [`record`] would give.
pub(crate) async fn check(tx: &mut PgConnection) -> sqlx::Result<()> {
    tx.execute("CLOSE durable_tx_step").await.map(drop)
}
