//! The subscription as its callers see it. Nothing here says how it is billed.

use durable::{Ctx, Failure, Request, RoundTrip, Secret, workflow};
use serde::{Deserialize, Serialize};

/// Bills a customer each month for a year. Start it with a [`Caller`] as its context.
#[workflow(declare)]
pub async fn subscription(cx: &mut Ctx<'_>, email: String, plan: Plan, card: Secret<String>)
-> Result<Ending, Failure>;

/// Changes the plan from the next month on, and answers with that month's number.
pub const CHANGE_PLAN: Request<Plan, u32> = Request::new("change_plan");

/// On whose behalf a run acts.
#[derive(Clone, Debug, Serialize, Deserialize, RoundTrip)]
pub struct Caller {
    pub tenant: String,
    pub user: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, RoundTrip)]
#[serde(rename_all = "snake_case")]
pub enum Plan {
    Basic,
    Pro,
}

#[derive(Debug, PartialEq, Serialize, Deserialize, RoundTrip)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// The year is paid for, and its statement is in the archive under this name.
    Completed { statement: String },
    /// The card was declined.
    Lapsed { month: u32, code: u16 },
}
