//! The invoices. No step here names a tenant: row-level security keeps each to its own rows.

use durable::{Attempt, tx_step};
use sqlx::PgConnection;

/// Roles belong to the whole server, so another database may have made this one already.
pub const TABLES: &str = "
    DO $$ BEGIN CREATE ROLE billing_tenant; EXCEPTION WHEN duplicate_object OR unique_violation THEN NULL; END $$;
    DO $$ BEGIN
        IF NOT pg_has_role('billing_tenant', 'USAGE') THEN GRANT billing_tenant TO CURRENT_USER; END IF;
    END $$;
    CREATE TABLE invoices (
        tenant text NOT NULL DEFAULT current_setting('billing.tenant'),
        subscription text NOT NULL, month bigint NOT NULL, cents bigint NOT NULL, receipt text NOT NULL);
    ALTER TABLE invoices ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own_rows ON invoices USING (tenant = current_setting('billing.tenant'));
    GRANT SELECT, INSERT ON invoices TO billing_tenant";

/// Confines the rest of the transaction to this tenant's rows.
pub async fn enter_tenant(tx: &mut PgConnection, tenant: &str) -> sqlx::Result<()> {
    let sql = "SELECT set_config('billing.tenant', $1, true), set_config('role', 'billing_tenant', true)";
    sqlx::query(sql).bind(tenant).execute(tx).await.map(drop)
}

#[tx_step]
pub(crate) async fn book(
    tx: &mut PgConnection,
    #[attempt] attempt: &Attempt,
    month: u32,
    cents: i64,
    receipt: &str,
) -> sqlx::Result<()> {
    let insert = sqlx::query("INSERT INTO invoices (subscription, month, cents, receipt) VALUES ($1, $2, $3, $4)");
    insert.bind(attempt.workflow_id()).bind(i64::from(month)).bind(cents).bind(receipt).execute(tx).await.map(drop)
}

/// The month and the cents of each of a subscription's invoices.
#[tx_step]
pub(crate) async fn read_invoices(tx: &mut PgConnection, subscription: &str) -> sqlx::Result<Vec<(i64, i64)>> {
    let select = sqlx::query_as("SELECT month, cents FROM invoices WHERE subscription = $1 ORDER BY month");
    select.bind(subscription).fetch_all(tx).await
}
