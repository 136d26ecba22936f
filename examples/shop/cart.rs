//! A cart, which answers each HTTP request that adds to it.

use std::time::Duration;

use durable::{Ctx, Failure, Request, RoundTrip, tx_step, workflow};
use serde::{Deserialize, Serialize};
use sqlx::PgTransaction;

/// Its answer is the cart's new total, in cents.
pub const ADD: Request<Line, i64> = Request::new("add");

/// A cart ends when nothing has been added for this long.
const ABANDONED_AFTER: Duration = Duration::from_secs(30 * 86_400);

#[derive(Clone, Serialize, Deserialize, RoundTrip)]
#[serde(deny_unknown_fields)]
pub struct Line {
    pub sku: String,
    pub units: u16,
}

#[workflow]
pub async fn cart(cx: &mut Ctx<'_>) -> Result<i64, Failure> {
    let mut total = 0;
    while let Some((line, reply)) = cx.accept(ADD).timeout(ABANDONED_AFTER).await? {
        match price_of(cx, &line.sku).await? {
            Some(cents) => {
                total += cents * i64::from(line.units);
                reply.send(cx, total).await?;
            }
            None => reply.refuse(cx, format!("there is no product {:?}", line.sku)).await?,
        }
    }
    Ok(total)
}

#[tx_step]
async fn price_of(tx: &mut PgTransaction<'_>, sku: &str) -> sqlx::Result<Option<i64>> {
    sqlx::query_scalar("SELECT cents::bigint FROM stock WHERE sku = $1").bind(sku).fetch_optional(&mut **tx).await
}
