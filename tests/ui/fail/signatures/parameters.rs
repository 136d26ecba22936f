use durable::{Attempt, Ctx, Failure, step, tx_step, workflow};

struct Order;

#[step]
fn not_async() -> Result<u8, Failure> {
    Ok(1)
}

#[tx_step]
async fn no_transaction(_order: &Order) -> Result<(), Failure> {
    Ok(())
}

#[step]
async fn not_a_tx_step(_tx: &mut sqlx::PgTransaction<'_>) -> Result<(), Failure> {
    Ok(())
}

#[step]
async fn mutable(_total: &mut u32) -> Result<(), Failure> {
    Ok(())
}

#[step]
async fn takes_context(_cx: &mut Ctx<'_>) -> Result<(), Failure> {
    Ok(())
}

#[step]
async fn owned_supplies(#[state] _order: Order, #[attempt] _attempt: Attempt) -> Result<(), Failure> {
    Ok(())
}

#[step(retries = 3)]
async fn not_clone(_order: Order) -> Result<(), Failure> {
    Ok(())
}

#[step]
struct NotAFunction;

#[workflow]
async fn callers_still_compile(cx: &mut Ctx<'_>) -> Result<u8, Failure> {
    no_transaction(cx, &Order).await?;
    not_a_tx_step(cx).await?;
    mutable(cx, &mut 1).await?;
    takes_context(cx).await?;
    owned_supplies(cx).await?;
    not_async(cx).await
}

fn main() {}
