use durable::{Ctx, Failure, step, workflow};

struct Billing;

impl Billing {
    #[step]
    async fn charge(cents: i64) -> Result<i64, Failure> {
        Ok(cents)
    }

    #[step]
    async fn refund(&mut self) -> Result<(), Failure> {
        Ok(())
    }

    #[workflow]
    async fn pay(_cx: &mut Ctx<'_>) -> Result<(), Failure> {
        Ok(())
    }
}

trait Gateway {
    async fn void(&self) -> Result<(), Failure>;
}

impl Gateway for Billing {
    #[step]
    async fn void(&self) -> Result<(), Failure> {
        Ok(())
    }
}

#[workflow]
async fn callers_still_compile(cx: &mut Ctx<'_>) -> Result<i64, Failure> {
    Billing::refund(cx).await?;
    Billing::charge(cx, 1).await
}

fn main() {}
