use durable::{Ctx, Engine, Failure, step, workflow};

#[step]
async fn charge(cents: i64) -> Result<String, Failure>;

#[workflow]
async fn pay(cx: &mut Ctx<'_>, cents: i64) -> Result<String, Failure>;

trait Gateway {
    #[step]
    async fn refund(&self, cents: i64) -> Result<(), Failure>;
}

async fn callers_still_compile(cx: &mut Ctx<'_>, engine: &Engine) {
    let _ = charge(cx, 1).await;
    let _ = pay::start(engine, "id", 1).await;
}

fn main() {}
