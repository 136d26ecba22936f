//! A year of monthly charges.

use std::time::{Duration, SystemTime};

use billing_api::{CHANGE_PLAN, Ending, Plan};
use durable::{Ctx, Failure, FailureContext, Secret, StepOptions, workflow};

use crate::books::book;
use crate::gateway::{GatewayError, charge};
use crate::mail::Mailer;
use crate::statement::statement;

pub const MONTH: Duration = Duration::from_secs(30 * 86_400);
const MONTHS: u32 = 12;

/// It is strict, so that no deploy can add a charge to the months that are over.
#[workflow(implements = billing_api::subscription, strict)]
pub async fn subscription(
    cx: &mut Ctx<'_>,
    email: String,
    mut plan: Plan,
    card: Secret<String>,
) -> Result<Ending, Failure> {
    let began = cx.now().await;
    for month in 1..=MONTHS {
        let cents = price(plan);
        // A new customer is waiting to hear, so the first charge gives up sooner.
        let options = if month == 1 { StepOptions::new().retries(1) } else { StepOptions::new() };
        let receipt = match charge(cx.with_options(options), &card, cents).await {
            Err(failure) if let Some(GatewayError::Declined { code }) = failure.downcast() => {
                notify(cx, &email, "Your card was declined, and your subscription has ended.").await?;
                return Ok(Ending::Lapsed { month, code });
            }
            charged => charged.context(format!("could not charge for month {month}"))?,
        };
        // The money has been taken, so a cancellation must not keep it out of the books.
        book(&mut cx.shielded("books"), month, cents, &receipt).await?;
        cx.log_once(|| tracing::info!(month, cents, "billed"));
        notify(cx, &email, &format!("We have charged {cents} cents for month {month}.")).await?;
        plan = plan_after(cx, plan, month, began + MONTH * month).await?;
    }
    let id = cx.workflow_id().to_owned();
    Ok(Ending::Completed { statement: statement::child(cx, id).await? })
}

fn price(plan: Plan) -> i64 {
    match plan {
        Plan::Basic => 900,
        Plan::Pro => 2_900,
    }
}

/// Billing goes on whether or not a mail got through.
async fn notify(cx: &mut Ctx<'_>, email: &str, text: &str) -> Result<(), Failure> {
    match Mailer::send(cx, email, text).await {
        Err(failure) if failure.is_cancelled() => Err(failure),
        _ => Ok(()),
    }
}

/// Takes changes of plan until this month ends, and returns the last.
async fn plan_after(cx: &mut Ctx<'_>, mut plan: Plan, month: u32, ends: SystemTime) -> Result<Plan, Failure> {
    loop {
        let left = ends.duration_since(cx.now().await).unwrap_or_default();
        let Some((wanted, reply)) = cx.accept(CHANGE_PLAN).timeout(left).await? else { return Ok(plan) };
        if month == MONTHS {
            reply.refuse(cx, Failure::permanent("the last month has been billed")).await?;
        } else {
            plan = wanted;
            reply.send(cx, month + 1).await?;
        }
    }
}
