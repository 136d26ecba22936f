//! Starts the runs that the dashboard shows.

use std::time::Duration;

use durable::{Engine, Error};

use crate::workflows::{checkout, gift_card, import, newsletter, review, stocktake, trip};

/// Starts runs that will need an operator: they hang, fail, stall, or wait for a signal, a request or a callback.
pub async fn start_problem_runs(engine: &Engine) -> Result<(), Error> {
    for (number, cents) in [(122, 2_500), (123, 4_200), (124, 125_000), (125, 1_900)] {
        checkout::start(engine, format!("order-{number}"), number, cents).await?;
    }
    gift_card::start(engine, "card-1", 5_000).await?;
    review::start(engine, "review-1").await?;
    stocktake::start(engine, "stocktake-1", 1_200).await?;
    import::start(engine, "import-0", 6).queue("imports").limit_key("north").await.map(drop)
}

/// Orders come in waves, with now and then a trip, an import or a burst of mail. Returns only on an error.
pub async fn generate(engine: &Engine) -> Result<(), Error> {
    for n in 126_u64.. {
        checkout::start(engine, format!("order-{n}"), n, fastrand::u64(500..90_200)).await?;
        if n % 12 == 0 {
            trip::start(engine, format!("trip-{n}"), n).await?;
        }
        if n % 70 == 0 {
            let tenant = ["north", "south", "east"][n as usize % 3];
            import::start(engine, format!("import-{n}"), 8).queue("imports").limit_key(tenant).await?;
        }
        if n % 250 == 0 {
            engine
                .start_all((0..90).map(|to| newsletter::start(engine, format!("mail-{n}-{to}")).queue("mail")))
                .await?;
        }
        tokio::time::sleep(Duration::from_secs_f64(0.3 + 0.2 * (n as f64 / 50.0).sin())).await;
    }
    Ok(())
}
