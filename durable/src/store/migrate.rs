//! Checking that the schema is one that this build can run on, and migrating it if not.

use std::sync::atomic::Ordering::Relaxed;

use sqlx::postgres::PgRow;
use sqlx::{AssertSqlSafe, ConnectOptions, Executor, FromRow, PgConnection, Row};

use super::connections::TIMEOUT;
use super::fault::{interruption, is_lock_timeout};
use super::migration_sql::{DIGESTS, KNOWN, statement};
use super::{Backoff, Schema, Statement, Store, sqlstate};
use crate::Error;
use crate::model::{Interruption, explained};

/// Begins a transaction that migrates. Under a stricter isolation, its snapshot would predate the work of whoever migrated
/// just before. The role's timeouts are lifted, because a migration takes as long as the tables are large, and may first
/// wait for another.
pub(super) const PREPARE_TRANSACTION: &str = "
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET LOCAL statement_timeout = 0;
    SELECT pg_catalog.set_config('transaction_timeout', '0', true)
    WHERE pg_catalog.current_setting('transaction_timeout', true) IS NOT NULL";

/// What the table `migrations` says of a schema. The default is for a schema that does not exist.
#[derive(Default)]
struct Applied {
    version: i32,
    /// The newest version that a build must know in order to run on it.
    newest_breaking: i32,
    /// Whether this build's routines have been applied. A later build's may have replaced them since.
    has_routines: bool,
    is_distributed: bool,
}

impl FromRow<'_, PgRow> for Applied {
    fn from_row(row: &PgRow) -> sqlx::Result<Self> {
        Ok(Self {
            version: row.try_get(0)?,
            newest_breaking: row.try_get(1)?,
            has_routines: row.try_get(2)?,
            is_distributed: row.try_get(3)?,
        })
    }
}

impl Applied {
    /// The row is read as JSON, because a schema that the first release made has no column `routine_sets`.
    fn query(schema: &Schema) -> Statement {
        let sql = "
            SELECT coalesce(pg_catalog.max(version), 0), coalesce(pg_catalog.max(version) FILTER (WHERE breaking), 0),
                   pg_catalog.bool_or(version = $1 AND pg_catalog.to_jsonb(m) -> 'routine_sets' ? CASE WHEN is_distributed THEN $3 ELSE $2 END) IS TRUE,
                   pg_catalog.bool_or(is_distributed) IS TRUE
            FROM durable.migrations m, (SELECT EXISTS (
                SELECT FROM pg_catalog.pg_attribute WHERE attrelid = pg_catalog.to_regclass('durable.distribution') AND attname = 'never'
            )) AS marked (is_distributed)";
        sqlx::query(schema.sql(sql)).bind(KNOWN).bind(&DIGESTS.plain).bind(&DIGESTS.distributed)
    }

    /// A newer release's routines serve this one too, unless it has marked a migration as breaking.
    fn check(&self, schema: &Schema) -> Result<(), Error> {
        let (schema, found) = (schema.name().to_owned(), self.version);
        if self.newest_breaking > KNOWN {
            Err(Error::SchemaTooNew { schema, found, known: KNOWN })
        } else if found < KNOWN || (found == KNOWN && !self.has_routines) {
            Err(Error::SchemaTooOld { schema, found, needed: KNOWN })
        } else {
            Ok(())
        }
    }
}

impl Store {
    /// Fails unless this build can run on the schema as it is, or as a migration under way leaves it. If the schema is
    /// current, this costs one read.
    pub async fn check_schema(&self) -> Result<(), Error> {
        match self.applied().await?.check(&self.schema) {
            Err(Error::SchemaTooOld { .. }) => {
                self.wait_for_migration().await?;
                self.applied().await?.check(&self.schema)
            }
            checked => checked,
        }
    }

    /// Fails unless histories can be read. A replay check reads a database before the deploy that migrates it, and needs only
    /// what every version has.
    #[cfg(feature = "testing")]
    pub async fn check_tables(&self) -> Result<(), Error> {
        let applied = self.applied().await?;
        let version = if applied.version > 0 { applied.version.max(KNOWN) } else { 0 };
        Applied { version, has_routines: true, ..applied }.check(&self.schema)
    }

    /// Brings the schema up to date. If it is, this costs one read and takes no lock.
    pub async fn migrate(&self) -> Result<(), Error> {
        match self.applied().await?.check(&self.schema) {
            Err(too_old @ Error::SchemaTooOld { .. }) => {
                match self.apply().await.map_err(|error| self.while_doing("migrate", error)) {
                    Err(Error::Database(error)) if sqlstate(&error).is_some_and(|code| code == "42501") => {
                        tracing::warn!(%error, "this role may not migrate");
                        return Err(too_old);
                    }
                    applied => applied?,
                }
                tracing::info!(schema = self.schema.name(), version = KNOWN, "migrated");
                // A newer release may have migrated first.
                self.check_schema().await
            }
            checked => checked,
        }
    }

    /// Advances the sequences that are behind their rows. If the role may not, returns what is wrong and the remedy.
    pub async fn advance_sequences(&self) -> sqlx::Result<Option<String>> {
        self.general.row(TIMEOUT, self.query("SELECT durable.advance_sequences()")).await.map(|(problem,)| problem)
    }

    /// A migration locks the table that this reads. If the read times out, it is sent again once no migration is under way.
    async fn applied(&self) -> sqlx::Result<Applied> {
        let mut may_have_been_locked = true;
        loop {
            let error = match self.retry_briefly(|| self.general.row(TIMEOUT, Applied::query(&self.schema))).await {
                Err(error) if sqlstate(&error).is_some_and(|code| code == "42P01") => return Ok(Applied::default()),
                Err(error) if is_timeout(&error) && may_have_been_locked => error,
                applied => {
                    return applied.inspect(|it: &Applied| self.is_distributed.store(it.is_distributed, Relaxed));
                }
            };
            let Ok(has_waited) = self.wait_for_migration().await else { return Err(error) };
            may_have_been_locked = has_waited;
        }
    }

    /// Returns whether another process was migrating.
    async fn wait_for_migration(&self) -> sqlx::Result<bool> {
        let sql = "
            SELECT WHERE NOT pg_catalog.pg_try_advisory_xact_lock_shared(
                pg_catalog.hashtextextended('durable migrations in ' || $1, 0))";
        let (mut backoff, mut has_waited) = (Backoff::default(), false);
        while self.retry_briefly(|| self.general.any(TIMEOUT / 5, self.query(sql).bind(self.schema.name()))).await? {
            has_waited = true;
            backoff.wait().await;
        }
        Ok(has_waited)
    }

    /// sqlx would log the whole text of a migration that is slow.
    pub(super) async fn open_for_migration(&self) -> sqlx::Result<PgConnection> {
        let options = (*self.connections.application.connect_options()).clone();
        self.connections.open_with(options.disable_statement_logging()).await
    }

    /// Says what was being done to the schema, in a database's error.
    pub(super) fn while_doing(&self, verb: &str, error: Error) -> Error {
        let Error::Database(error) = error else { return error };
        explained(error, |cause| format!("could not {verb} the schema {}: {cause}", self.schema)).into()
    }

    async fn apply(&self) -> Result<(), Error> {
        let mut connection = self.open_for_migration().await?;
        // A database's encoding never changes, so a schema that exists has passed this check.
        let encoding: String = connection.fetch_one("SHOW server_encoding").await?.try_get(0)?;
        if encoding != "UTF8" {
            return Err(Error::Encoding { found: encoding });
        }

        // The whole transaction is one message, so it commits even if this process freezes while it holds the locks.
        let sql = format!("{PREPARE_TRANSACTION}; {}", statement(&self.schema));
        loop {
            match connection.execute(AssertSqlSafe(sql.as_str())).await {
                Err(error) if is_lock_timeout(&error) => tracing::warn!(%error, "could not migrate; trying again"),
                done => return done.map(drop).map_err(Error::from),
            }
        }
    }
}

fn is_timeout(error: &sqlx::Error) -> bool {
    interruption(error) == Some(Interruption::StatementTimeout)
        || sqlstate(error).is_some_and(|code| code == "25P04")
        || matches!(error, sqlx::Error::Io(error) if error.kind() == std::io::ErrorKind::TimedOut)
}
