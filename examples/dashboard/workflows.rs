//! Workflows with retries, branches, waits and children. Their steps only take time, and sometimes fail.

use std::ops::Range;
use std::time::Duration;

use durable::{Attempt, Ctx, Failure, Request, Signal, Topic, step, tx_step, workflow};
use sqlx::PgConnection;

pub const APPROVAL: Signal<bool> = Signal::new("approval");
/// Takes an amount in cents, and answers with what is left.
const SPEND: Request<u64, u64> = Request::new("spend");
const STAGE: Topic<String> = Topic::new("stage");

async fn work(milliseconds: Range<u64>) {
    tokio::time::sleep(Duration::from_millis(fastrand::u64(milliseconds))).await;
}

#[tx_step]
async fn reserve(tx: &mut PgConnection, #[attempt] attempt: &Attempt) -> sqlx::Result<()> {
    sqlx::query("INSERT INTO reservations VALUES ($1)").bind(attempt.workflow_id()).execute(tx).await.map(drop)
}

#[step]
async fn screen(cents: u64) -> Result<f64, Failure> {
    work(150..400).await;
    Ok((cents % 100) as f64 / 100.0)
}

#[step]
async fn quote(cents: u64) -> Result<u64, Failure> {
    work(300..600).await;
    Ok(cents / 5)
}

#[step(retries = 3, backoff = "300ms..2s")]
async fn charge(#[attempt] attempt: &Attempt, number: u64, cents: u64) -> Result<String, Failure> {
    work(200..500).await;
    match (number % 41, number % 6, attempt.number()) {
        (7, ..) => Err(Failure::permanent("the card was declined")),
        (_, 3, 1) => Err("the payment service answered 429 Too Many Requests".into()),
        _ => Ok(format!("receipt {} for {cents} cents", &attempt.idempotency_key()[..8])),
    }
}

#[step(retries = 2, backoff = "400ms..2s")]
async fn ship(#[attempt] attempt: &Attempt, number: u64) -> Result<String, Failure> {
    work(200..400).await;
    match (number, attempt.number()) {
        (123, ..=3) => Err("the carrier answered 503 Service Unavailable".into()),
        // This call never returns, and the step has no timeout.
        (122, 1) => std::future::pending().await,
        // jsonb cannot hold a NUL, so this run stalls.
        (125, _) => Ok("parcel\0".to_owned()),
        _ => Ok(format!("parcel {}", number * 7919)),
    }
}

#[workflow]
pub async fn checkout(cx: &mut Ctx<'_>, number: u64, cents: u64) -> Result<String, Failure> {
    reserve(cx).await?;
    let (mut fraud, mut tax) = (cx.branch("fraud"), cx.branch("tax"));
    let (_, tax) = tokio::try_join!(screen(&mut fraud, cents), quote(&mut tax, cents))?;
    if cents > 90_000 && cx.receive(APPROVAL).timeout(Duration::from_hours(24)).await? != Some(true) {
        return Err(Failure::permanent("the order was not approved"));
    }
    charge(cx, number, cents + tax).await?;
    cx.sleep("cool_off", Duration::from_millis(800)).await?;
    ship(cx, number).await
}

#[step]
async fn book(what: &str, is_available: bool) -> Result<String, Failure> {
    work(300..1200).await;
    if is_available { Ok(format!("{what} booked")) } else { Err(Failure::permanent(format!("no {what} is left"))) }
}

#[step]
async fn refund() -> Result<(), Failure> {
    work(200..400).await;
    Ok(())
}

#[workflow]
pub async fn trip(cx: &mut Ctx<'_>, number: u64) -> Result<(), Failure> {
    book(cx, "flight", true).await?;
    cx.compensate("flight", |mut cx| async move { refund(&mut cx).await });
    book(cx, "hotel", !number.is_multiple_of(7)).await?;
    cx.sleep("until_departure", Duration::from_secs(20 + number % 60)).await
}

#[step]
async fn copy_rows(page: u32) -> Result<u32, Failure> {
    work(500..1500).await;
    Ok(500 - page)
}

#[workflow]
pub async fn import_page(cx: &mut Ctx<'_>, page: u32) -> Result<u32, Failure> {
    copy_rows(cx, page).await
}

#[workflow]
pub async fn import(cx: &mut Ctx<'_>, pages: u32) -> Result<u32, Failure> {
    let mut children = Vec::new();
    for page in 0..pages {
        children.push(import_page::child(cx, page).start().await?);
    }
    let mut rows = 0;
    for child in children {
        rows += child.result(cx).await?;
    }
    Ok(rows)
}

#[step]
async fn count(shelf: u32) -> Result<u32, Failure> {
    if shelf == 3 { Err(Failure::permanent("the shelf is missing")) } else { Ok(shelf % 40) }
}

/// A long run, which goes on to count every other shelf before it reports the one that failed.
#[workflow]
pub async fn stocktake(cx: &mut Ctx<'_>, shelves: u32) -> Result<u32, Failure> {
    let counted =
        cx.fan_out("shelf", 20, 0..shelves, u32::to_string, |mut cx, n| async move { count(&mut cx, n).await });
    counted.await?.into_iter().sum()
}

#[step]
async fn send_mail() -> Result<(), Failure> {
    work(50..150).await;
    Ok(())
}

#[workflow]
pub async fn newsletter(cx: &mut Ctx<'_>) -> Result<(), Failure> {
    send_mail(cx).await
}

#[workflow]
pub async fn report(cx: &mut Ctx<'_>) -> Result<(), Failure> {
    copy_rows(cx, 0).await?;
    send_mail(cx).await
}

#[workflow]
pub async fn review(cx: &mut Ctx<'_>) -> Result<bool, Failure> {
    let verdict = cx.callback::<bool>("verdict").await?;
    cx.publish(STAGE, "with the reviewer".to_owned()).await;
    verdict.result(cx).await
}

#[workflow]
pub async fn gift_card(cx: &mut Ctx<'_>, cents: u64) -> Result<(), Failure> {
    let mut left = cents;
    while left > 0 {
        let (spent, reply) = cx.accept(SPEND).await?;
        if spent > left {
            reply.refuse(cx, Failure::permanent(format!("only {left} cents are left"))).await?;
        } else {
            left -= spent;
            reply.send(cx, left).await?;
        }
    }
    Ok(())
}
