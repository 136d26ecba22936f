//! The dashboard, mounted in an application with a live workload: `cargo run --example dashboard`.
//!
//! Order 123 has been charged and not shipped. Find out why, and fix it.

mod traffic;
mod workflows;

use std::time::Duration;

use axum::{Extension, Router};
use durable::admin::Operator;
use durable::dashboard::Dashboard;
use durable::{Engine, Queue, Rate, Retention};
use sqlx::Executor;
use workflows::{checkout, gift_card, import, import_page, newsletter, report, review, stocktake, trip};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let db = durable::dev::Database::new().await?;
    let pool = db.pool().await?;
    pool.execute("CREATE TABLE reservations (order_id text PRIMARY KEY)").await?;

    let shop = Engine::builder(pool.clone())
        .register::<checkout>()
        .register::<trip>()
        .register::<gift_card>()
        .register::<report>()
        .register::<review>()
        .register::<stocktake>()
        .declare(report::schedule("sales-report").cron("* * * * *"))
        .retention(Retention::new().completed(Duration::from_hours(2)))
        .launch()
        .await?;
    let back_office = Engine::builder(pool)
        .register::<import>()
        .register::<import_page>()
        .register::<newsletter>()
        .declare(Queue::new("imports").concurrency(4).concurrency_per_key(2))
        .declare(Queue::new("mail").rate(Rate::per_second(3)))
        .queues(["imports", "mail"])
        .launch()
        .await?;
    traffic::start_problem_runs(&shop).await?;

    // An application puts its own authentication here, and names whoever has signed in.
    let dashboard = Dashboard::new(&shop).allow_actions(true).router().layer(Extension(Operator::new("visitor")));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, Router::new().nest_service("/ops", dashboard)).into_future());
    println!("The dashboard is at {url}/ops until Ctrl-C. Order 123 was charged and not shipped.");
    // Only a throwaway server's URL is printed, since the user's own may hold a real password.
    if std::env::var_os("DATABASE_URL").is_none() {
        println!("For `durable show order-123`: export DATABASE_URL='{}'", db.url());
    }

    tokio::select! {
        stopped = traffic::generate(&shop) => stopped?,
        interrupted = tokio::signal::ctrl_c() => interrupted?,
    }
    tokio::join!(shop.shutdown(), back_office.shutdown());
    Ok(())
}
