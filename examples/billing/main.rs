//! Monthly subscriptions for several tenants, laid out as a real service is: `cargo run --example billing`.
//!
//! | Crate | Has |
//! |---|---|
//! | `api` | the workflow's declaration, and the types that go with it |
//! | `web` | the HTTP handlers, which depend only on `api` |
//! | `worker` | the workflow, its steps and the hooks |
//!
//! This file runs the web front and the worker in one process, with an engine each, and plays two customers. The tests run a whole year:
//! `cargo test --example billing`. Both create the Postgres role `billing_tenant`, which stays on a server that `DATABASE_URL` names.

#[path = "../common/loopback.rs"]
mod loopback;
mod sandbox;
#[cfg(test)]
mod tests;

use anyhow::ensure;
use clap::Parser;
use durable::Engine;
use reqwest::{Method, StatusCode};
use sandbox::{DECLINED_CARD, GOOD_CARD, KEY};
use serde_json::{Value, json};

#[derive(Parser)]
#[command(name = "billing", about = "Monthly subscriptions for several tenants")]
struct Arguments {}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Arguments {} = Arguments::parse();
    let db = durable::dev::Database::new().await?;
    let pool = db.pool().await?;
    let (worker, services) = sandbox::worker(pool.clone()).await?;
    let worker = worker.launch().await?;
    let front = Engine::builder(pool.clone()).secret_key("2026", KEY).launch().await?;
    let played = play(&loopback::serve(billing_web::routes(front)).await?).await;
    worker.shutdown().await;
    played?;

    println!();
    services.mails.try_iter().for_each(|mail| println!("{mail}"));
    let stored = sqlx::query_scalar("SELECT input->'card'->>'secret' FROM durable.workflows WHERE id = 'acme/s1'");
    let stored: String = stored.fetch_one(&pool).await?;
    println!("\nThe first card is stored as {stored:.48}...");
    let invoices: Vec<(String, i64)> = sqlx::query_as("SELECT tenant, cents FROM invoices").fetch_all(&pool).await?;
    ensure!(invoices == [("acme".to_owned(), 900)], "the books are wrong: {invoices:?}");
    ensure!(services.archive.download("acme/s1.csv").is_empty(), "a statement was made before the year had ended");
    ensure!(services.gateway.charges.lock().is_ok_and(|charges| charges.len() == 1), "the charges are wrong");
    Ok(())
}

async fn play(url: &str) -> anyhow::Result<()> {
    let client = loopback::client()?;
    let call = async |tenant: &str, method: Method, path: &str, body: Value, expected: StatusCode| {
        let request = client.request(method.clone(), format!("{url}/subscriptions/{path}"));
        let response = request.header("x-tenant", tenant).header("x-user", "owner").json(&body).send().await?;
        let (status, text) = (response.status(), response.text().await?);
        println!("{tenant:7} {:6} {path:10} {} {}", method.as_str(), status.as_u16(), text.trim_end());
        ensure!(status == expected, "expected {expected}");
        Ok(())
    };
    let signup = |card: &str| json!({"email": "customer@example.com", "plan": "basic", "card": card});
    call("acme", Method::PUT, "s1", signup(GOOD_CARD), StatusCode::CREATED).await?;
    call("acme", Method::PUT, "s1", signup(GOOD_CARD), StatusCode::OK).await?;
    call("acme", Method::PUT, "s1/plan", json!("pro"), StatusCode::OK).await?;
    call("globex", Method::PUT, "s1/plan", json!("pro"), StatusCode::NOT_FOUND).await?;
    call("globex", Method::PUT, "s1", signup(DECLINED_CARD), StatusCode::CREATED).await?;
    call("globex", Method::GET, "s1/ending", Value::Null, StatusCode::OK).await?;
    call("acme", Method::DELETE, "s1", Value::Null, StatusCode::ACCEPTED).await?;
    call("acme", Method::GET, "s1/ending", Value::Null, StatusCode::GONE).await
}
