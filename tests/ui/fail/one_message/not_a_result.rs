use durable::{Ctx, Failure, step, workflow};

#[derive(serde::Serialize, serde::Deserialize, durable::RoundTrip)]
struct Receipt {
    cents: i64,
}

#[step]
async fn charge() -> Receipt {
    Receipt { cents: 1 }
}

#[workflow]
async fn caller_still_compiles(cx: &mut Ctx<'_>) -> Result<i64, Failure> {
    Ok(charge(cx).await?.cents)
}

fn main() {}
