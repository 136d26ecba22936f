//! The business code.

use std::time::Duration;

use durable::{Attempt, Ctx, Failure, RoundTrip, step, tx_step, workflow};
use serde::{Deserialize, Serialize};
use sqlx::PgTransaction;

use crate::approval::await_approval;
use crate::payments::Gateway;

#[derive(Clone, Serialize, Deserialize, RoundTrip)]
pub struct Order {
    pub id: String,
    pub sku: String,
    pub units: i32,
    pub cents: i64,
}

#[workflow]
pub async fn fulfil(cx: &mut Ctx<'_>, order: Order, approve_within: Duration) -> Result<(), Failure> {
    // Compensations run newest first, so the order is closed after the refund and the restock.
    let id = order.id.clone();
    cx.compensate("close", |mut cx| async move { set_status(&mut cx, &id, "closed").await });

    reserve(cx, &order).await?;
    let reserved = order.clone();
    cx.compensate("restock", |mut cx| async move { restock(&mut cx, &reserved).await });

    // The refund is registered before the charge, because a charge may take the money and still time out.
    let id = order.id.clone();
    cx.compensate("refund", |mut cx| async move { refund(&mut cx, &id).await });
    charge(cx, &order).await?;

    set_status(cx, &order.id, "awaiting approval").await?;
    await_approval(cx, &order.id, approve_within).await?;
    set_status(cx, &order.id, "shipped").await
}

#[tx_step]
async fn reserve(tx: &mut PgTransaction<'_>, order: &Order) -> Result<(), Failure> {
    let take = sqlx::query("UPDATE stock SET units = units - $2 WHERE sku = $1 AND units >= $2");
    if take.bind(&order.sku).bind(order.units).execute(&mut **tx).await?.rows_affected() == 0 {
        return Err(Failure::permanent("out of stock"));
    }
    Ok(())
}

#[tx_step]
async fn restock(tx: &mut PgTransaction<'_>, order: &Order) -> sqlx::Result<()> {
    let put_back = sqlx::query("UPDATE stock SET units = units + $2 WHERE sku = $1");
    put_back.bind(&order.sku).bind(order.units).execute(&mut **tx).await?;
    Ok(())
}

#[step(retries = 5, backoff = "100ms..1m", timeout = "20s")]
async fn charge(#[state] gateway: &Gateway, #[attempt] attempt: &Attempt, order: &Order) -> reqwest::Result<()> {
    gateway.charge(&order.id, order.cents, attempt.idempotency_key()).await
}

#[step(retries = 20, backoff = "100ms..1h", timeout = "20s")]
async fn refund(#[state] gateway: &Gateway, order_id: &str) -> reqwest::Result<()> {
    gateway.refund(order_id).await
}

#[tx_step]
async fn set_status(tx: &mut PgTransaction<'_>, order_id: &str, status: &str) -> sqlx::Result<()> {
    sqlx::query("UPDATE orders SET status = $2 WHERE id = $1").bind(order_id).bind(status).execute(&mut **tx).await?;
    Ok(())
}
