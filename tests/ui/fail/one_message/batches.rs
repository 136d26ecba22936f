use durable::{Attempt, Ctx, Failure, step, tx_step, workflow};

#[step(batch = 8)]
async fn no_slice(word: String) -> Result<Vec<u8>, Failure> {
    Ok(word.into_bytes())
}

#[step(batch = 8)]
async fn two_arguments(bytes: &[u8], _tenant: &str) -> Result<Vec<u8>, Failure> {
    Ok(bytes.to_vec())
}

#[step(batch = 8)]
async fn borrowed_calls(words: &[&str]) -> Result<Vec<()>, Failure> {
    Ok(vec![(); words.len()])
}

#[tx_step(batch = 8)]
async fn one_result(_tx: &mut sqlx::PgConnection, bytes: &[u8]) -> Result<usize, Failure> {
    Ok(bytes.len())
}

#[step(batch = 8)]
async fn one_attempt(#[attempt] _attempt: &Attempt, bytes: &[u8]) -> Result<Vec<u8>, Failure> {
    Ok(bytes.to_vec())
}

#[step(batch = 0)]
async fn empty(bytes: &[u8]) -> Result<Vec<u8>, Failure> {
    Ok(bytes.to_vec())
}

#[step(batch = 8, at_most_once)]
async fn once(bytes: &[u8]) -> Result<Vec<u8>, Failure> {
    Ok(bytes.to_vec())
}

#[workflow]
async fn inline(cx: &mut Ctx<'_>) -> Result<u8, Failure> {
    #[step(batch = 8)]
    let number = 1_u8;
    Ok(number)
}

fn main() {}
