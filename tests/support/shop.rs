//! The cart and the approval of the example `shop`, for worker processes to serve.

#[path = "../../examples/shop/approval.rs"]
mod approval;
#[path = "../../examples/shop/cart.rs"]
mod carts;

use std::time::Duration;

pub use carts::{ADD, Line, cart};
use durable::{Ctx, Failure, workflow};

pub const TABLES: &str = "
    CREATE TABLE stock AS SELECT 'teapot' AS sku, 100 AS cents;
    CREATE TABLE mails (order_id text, link text)";

#[workflow]
pub async fn approved_order(cx: &mut Ctx<'_>) -> Result<(), Failure> {
    let id = cx.workflow_id().to_owned();
    approval::await_approval(cx, &id, Duration::from_secs(3600)).await
}
