use durable::{Failure, step, tx_step};

#[tx_step(at_most_once)]
async fn once(_tx: &mut sqlx::PgConnection) -> Result<(), Failure> {
    Ok(())
}

#[tx_step(heartbeat = "30s")]
async fn beats(_tx: &mut sqlx::PgConnection) -> Result<(), Failure> {
    Ok(())
}

#[step(at_most_once, poll = "1s")]
async fn looks() -> Result<Option<u8>, Failure> {
    Ok(None)
}

const SECONDS: u64 = 20;

#[step(timeout = SECONDS)]
async fn not_a_duration() -> Result<(), Failure> {
    Ok(())
}

#[step]
async fn owned_context(#[context] _tenant: String) -> Result<(), Failure> {
    Ok(())
}

fn main() {}
