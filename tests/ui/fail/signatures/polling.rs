use durable::{Ctx, Failure, step, workflow};

#[step(poll = "5s..1m")]
async fn no_option() -> Result<u8, Failure> {
    Ok(1)
}

#[step(poll = "5s..1m")]
async fn no_result() -> Option<u8> {
    None
}

#[step(poll = "5s..1m")]
async fn nothing() {}

#[step(poll = "1m..5s")]
async fn backwards() -> anyhow::Result<Option<u8>> {
    Ok(None)
}

#[step(poll)]
async fn no_interval() -> anyhow::Result<Option<u8>> {
    Ok(None)
}

struct Ticket;

#[step(poll = "5s")]
async fn owned(_ticket: Ticket) -> Result<Option<()>, Failure> {
    Ok(None)
}

#[workflow]
async fn callers_still_compile(cx: &mut Ctx<'_>) -> Result<u8, Failure> {
    nothing(cx).await?;
    Ok(no_option(cx).await? + no_result(cx).await? + backwards(cx).await? + no_interval(cx).await?)
}

async fn fetch() -> std::io::Result<Option<u8>> {
    Ok(None)
}

#[workflow]
async fn inline(cx: &mut Ctx<'_>) -> Result<(), Failure> {
    #[step(poll = "5s")]
    let _no_option = 1_u8;
    #[step(poll = "5s")]
    let _no_question_mark: u8 = fetch().await;
    #[step(poll = "5s")]
    let _other_type: String = fetch().await?;
    Ok(())
}

fn main() {}
