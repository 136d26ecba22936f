//! The business code.

use std::collections::HashSet;

use durable::{Attempt, Ctx, Engine, Failure, Queue, RoundTrip, Start, Topic, tx_step, workflow};
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;

use crate::file::File;

pub const TABLE: &str = "
    CREATE TABLE IF NOT EXISTS imported_products (
        tenant text, sku text, name text NOT NULL, cents bigint NOT NULL, import_id text NOT NULL,
        landed bigint GENERATED ALWAYS AS IDENTITY, PRIMARY KEY (tenant, sku))";

/// Reports progress: the line number of each row, once it is imported or rejected.
pub const ROW_DONE: Topic<u64> = Topic::new("row_done");

const QUEUE: &str = "imports";
const ROWS_AT_ONCE: usize = 256;

/// However many processes there are, a tenant's imports run one after another, and hold up no other tenant's.
pub fn queue() -> Queue {
    Queue::new(QUEUE).concurrency(8).concurrency_per_key(1).keep_slots()
}

/// Starts an import. The run's id comes from the tenant and the file, so a second call finds the existing run.
pub fn start(engine: &Engine, tenant: &str, File { hash, rows }: File) -> Start<import> {
    import::start(engine, format!("{tenant}/{hash}"), tenant.to_owned(), rows).queue(QUEUE).limit_key(tenant)
}

#[derive(Clone, Serialize, Deserialize, RoundTrip)]
pub struct Product {
    pub sku: String,
    pub name: String,
    pub cents: i64,
}

#[derive(Serialize, Deserialize, RoundTrip)]
pub struct Row {
    pub line: u64,
    /// The product, or the reason why the row is rejected.
    pub product: Result<Product, String>,
}

#[derive(Serialize, Deserialize, RoundTrip)]
pub struct Report {
    pub imported: usize,
    /// Each bad row's line, and what is wrong with it.
    pub rejected: Vec<(u64, String)>,
}

/// The rows are the input, and not the file's path, so that a replay sees the same ones whatever became of the file.
#[workflow]
pub async fn import(cx: &mut Ctx<'_>, tenant: String, rows: Vec<Row>) -> Result<Report, Failure> {
    let results =
        cx.fan_out("line", ROWS_AT_ONCE, &rows, |row| row.line, |cx, row| import_row(cx, &tenant, row)).await?;
    let rejected: Vec<_> =
        rows.iter().zip(results).filter_map(|(row, result)| Some((row.line, format!("{:#}", result.err()?)))).collect();
    Ok(Report { imported: rows.len() - rejected.len(), rejected })
}

async fn import_row(mut cx: Ctx<'_>, tenant: &str, row: &Row) -> Result<(), Failure> {
    let result = match row.product.clone() {
        Ok(product) => {
            let taken = Failure::permanent(format!("the sku {:?} is in the catalogue already", product.sku));
            let is_new = insert(&mut cx, Entry { tenant: tenant.to_owned(), product }).await;
            is_new.and_then(|is_new| if is_new { Ok(()) } else { Err(taken) })
        }
        Err(problem) => Err(Failure::permanent(problem)),
    };
    cx.publish(ROW_DONE, row.line).await;
    result
}

#[derive(Serialize)]
struct Entry {
    tenant: String,
    product: Product,
}

/// Gives whether each product was new. A sku that is taken is a result and not an error, which would have the batch divided.
#[tx_step(batch = ROWS_AT_ONCE)]
async fn insert(tx: &mut PgConnection, #[attempt] attempts: &[Attempt], entries: &[Entry]) -> sqlx::Result<Vec<bool>> {
    let sql = "
        INSERT INTO imported_products SELECT * FROM unnest($1::text[], $2::text[], $3::text[], $4::bigint[], $5::text[])
        ON CONFLICT DO NOTHING RETURNING tenant, sku";
    let column = |field: fn(&Entry) -> &str| entries.iter().map(field).collect::<Vec<_>>();
    let insert = sqlx::query_as(sql)
        .bind(column(|entry| &entry.tenant))
        .bind(column(|entry| &entry.product.sku))
        .bind(column(|entry| &entry.product.name))
        .bind(entries.iter().map(|entry| entry.product.cents).collect::<Vec<_>>())
        .bind(attempts.iter().map(Attempt::workflow_id).collect::<Vec<_>>());
    let mut new: HashSet<(String, String)> = insert.fetch_all(tx).await?.into_iter().collect();
    Ok(entries.iter().map(|entry| new.remove(&(entry.tenant.clone(), entry.product.sku.clone()))).collect())
}
