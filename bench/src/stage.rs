//! A fresh database for one measurement.

use anyhow::{Result, ensure};
use durable::dev::Database;
use sqlx::postgres::PgPoolOptions;
use sqlx::{AssertSqlSafe, Executor, PgPool};

pub const ACCOUNTS: i32 = 10_000;
pub const POOL: u32 = 20;

pub struct Stage {
    /// For the benchmark's own statements.
    pub pool: PgPool,
    db: Database,
}

impl Stage {
    pub async fn new() -> Result<Self> {
        Self::on(crate::citus::is_citus().await).await
    }

    pub async fn undistributed() -> Result<Self> {
        Self::on(false).await
    }

    async fn on(is_citus: bool) -> Result<Self> {
        let db = if is_citus { crate::citus::distributed_database().await } else { Database::new().await? };
        let stage = Self { pool: PgPoolOptions::new().max_connections(2).connect(db.url()).await?, db };
        for setting in ["fsync", "synchronous_commit"] {
            ensure!(stage.text(&format!("SHOW {setting}")).await? == "on", "{setting} must be on");
        }
        stage.sql("CREATE TABLE public.accounts (id int PRIMARY KEY, cents bigint NOT NULL DEFAULT 0)").await?;
        stage.sql(&format!("INSERT INTO accounts SELECT generate_series(1, {ACCOUNTS}); ANALYZE accounts")).await?;
        if is_citus {
            stage.sql("SELECT create_distributed_table('accounts', 'id')").await?;
        }
        // So that no measurement pays for the one before.
        stage.sql("CHECKPOINT").await?;
        Ok(stage)
    }

    pub fn url(&self) -> &str {
        self.db.url()
    }

    pub async fn sql(&self, sql: &str) -> Result<()> {
        Ok(self.pool.execute(AssertSqlSafe(sql)).await.map(drop)?)
    }

    pub async fn text(&self, sql: &str) -> Result<String> {
        Ok(sqlx::query_scalar(AssertSqlSafe(sql)).fetch_one(&self.pool).await?)
    }

    pub async fn number(&self, sql: &str) -> Result<u64> {
        Ok(self.text(&format!("SELECT ({sql})::bigint::text")).await?.parse()?)
    }

    pub async fn expect(&self, sql: &str, expected: u64) -> Result<()> {
        let found = self.number(sql).await?;
        ensure!(found == expected, "`{sql}` gives {found}, and should give {expected}");
        Ok(())
    }

    /// The processes that serve this database, if they are on this machine.
    pub async fn backends(&self) -> Result<Vec<i32>> {
        let sql = "SELECT pid FROM pg_stat_activity WHERE datname = current_database()";
        Ok(sqlx::query_scalar(sql).fetch_all(&self.pool).await?)
    }
}

pub async fn pool(url: &str) -> Result<PgPool> {
    Ok(PgPoolOptions::new().max_connections(POOL).connect(url).await?)
}
