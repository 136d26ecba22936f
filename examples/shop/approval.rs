//! Asking for an approval by a link. Whoever has the link can decide, once.

use std::time::Duration;

use durable::{Ctx, Failure, tx_step};
use sqlx::PgTransaction;

/// Fails unless the order is approved in time.
pub async fn await_approval(cx: &mut Ctx<'_>, order_id: &str, within: Duration) -> Result<(), Failure> {
    let approval = cx.callback::<bool>("approval").await?;
    mail_link(cx, order_id, approval.token()).await?;
    match approval.result(cx).timeout(within).await? {
        Some(true) => Ok(()),
        Some(false) => Err(Failure::permanent("rejected")),
        None => Err(Failure::permanent("not approved in time")),
    }
}

/// The table `mails` stands in for the approver's mailbox.
#[tx_step]
async fn mail_link(tx: &mut PgTransaction<'_>, order_id: &str, token: &str) -> sqlx::Result<()> {
    let insert = sqlx::query("INSERT INTO mails (order_id, link) VALUES ($1, '/approvals/' || $2)");
    insert.bind(order_id).bind(token).execute(&mut **tx).await.map(drop)
}
