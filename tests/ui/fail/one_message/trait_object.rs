use durable::{Ctx, Failure, step, workflow};

trait Gateway {
    fn charge(&self) -> i64;
}

#[step]
async fn charge(#[state] gateway: &dyn Gateway) -> Result<i64, Failure> {
    Ok(gateway.charge())
}

#[workflow]
async fn caller_still_compiles(cx: &mut Ctx<'_>) -> Result<i64, Failure> {
    charge(cx).await
}

fn main() {}
