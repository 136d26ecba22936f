//! A web shop whose failed orders are refunded and restocked: `cargo run --example shop`.
//!
//! The workflows are in `orders.rs` and `cart.rs`, and the handlers are in `api.rs`. This file sends in some customers, and checks the
//! books afterwards. To be the customer yourself: `cargo run --example shop -- --serve`.

mod api;
mod approval;
mod cart;
mod customers;
#[path = "../common/loopback.rs"]
mod loopback;
mod orders;
mod payments;
mod problem;

use anyhow::ensure;
use clap::Parser;
use durable::Engine;
use sqlx::{Executor, PgPool};

const TABLES: &str = "
    CREATE TABLE stock (sku text PRIMARY KEY, units integer NOT NULL, cents integer NOT NULL);
    CREATE TABLE orders (id text PRIMARY KEY, sku text REFERENCES stock, units integer, status text DEFAULT 'placed');
    CREATE TABLE mails (order_id text PRIMARY KEY, link text NOT NULL);
    INSERT INTO stock VALUES ('teapot', 10, 4200)";

#[derive(Parser)]
#[command(name = "shop", about = "A web shop whose failed orders are refunded and restocked")]
struct Arguments {
    /// Serve until Ctrl-C, instead of sending the scripted orders
    #[arg(long)]
    serve: bool,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Arguments { serve } = Arguments::parse();
    let db = durable::dev::Database::new().await?;
    let pool = db.pool().await?;
    pool.execute(TABLES).await?;
    let gateway = payments::serve(pool.clone()).await?;
    let engine = Engine::builder(pool.clone())
        .register::<orders::fulfil>()
        .register::<cart::cart>()
        .state(gateway)
        .launch()
        .await?;
    let url = loopback::serve(api::routes(pool.clone(), engine.clone())).await?;

    let visited = if serve { serve_until_interrupted(&url).await } else { customers::visit(&url).await };
    engine.shutdown().await;
    visited?;

    let (stock, orders) = books(&pool).await?;
    let expected = [
        ("approved", 8_400, 0),
        ("cancelled", 16_800, 16_800),
        ("ignored", 12_600, 12_600),
        ("rejected", 4_200, 4_200),
        ("too-many", 0, 0),
    ];
    let expected = expected.map(|(id, charged, refunded)| (id.to_owned(), charged, refunded));
    ensure!(serve || (stock == 8 && orders == expected), "the books are wrong: expected 8 teapots and {expected:?}");
    Ok(())
}

async fn serve_until_interrupted(url: &str) -> anyhow::Result<()> {
    println!(
        r#"The shop has 10 teapots, and is open until Ctrl-C. Try:
    curl -i {url}/carts/mine/lines/1 --json '{{"sku": "teapot", "units": 2}}'
    curl -i {url}/orders --json '{{"id": "first", "sku": "teapot", "units": 2, "approve_within_seconds": 60}}'
    curl -i {url}/orders/first
    curl -i {url}$(curl -s {url}/mails/first) --json '{{"approved": true}}'
    curl -i {url}/orders/first/cancellation -X POST"#
    );
    Ok(tokio::signal::ctrl_c().await?)
}

/// Prints and returns the stock, and the cents charged and refunded for each order.
async fn books(pool: &PgPool) -> sqlx::Result<(i32, Vec<(String, i64, i64)>)> {
    let stock = sqlx::query_scalar("SELECT units FROM stock").fetch_one(pool).await?;
    let orders = sqlx::query_as(
        "SELECT id, coalesce(sum(cents), 0)::bigint,
                coalesce(sum(cents) FILTER (WHERE reference IN (SELECT reference FROM refunds)), 0)::bigint
         FROM orders LEFT JOIN charges ON reference = id GROUP BY id ORDER BY id",
    );
    let orders: Vec<(String, i64, i64)> = orders.fetch_all(pool).await?;
    println!("\n{:10} {:>8} {:>8}", "order", "charged", "refunded");
    for (id, charged, refunded) in &orders {
        println!("{:10} {charged:8} {refunded:8}", id.escape_debug().to_string());
    }
    println!("{stock} of 10 teapots are left");
    Ok((stock, orders))
}
