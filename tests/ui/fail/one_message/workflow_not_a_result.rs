use durable::{Ctx, Engine, workflow};

#[derive(serde::Serialize, serde::Deserialize, durable::RoundTrip)]
struct Receipt {
    cents: i64,
}

#[workflow]
async fn pay(_cx: &mut Ctx<'_>) -> Receipt {
    Receipt { cents: 1 }
}

async fn caller_still_compiles(engine: &Engine) -> Result<i64, durable::Error> {
    Ok(pay::start(engine, "id").await?.result().await?.cents)
}

fn main() {}
