//! The HTTP handlers. They start, change and await subscriptions with full types, and link none of the billing code.

use axum::extract::{FromRequestParts, Path, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::{Json, Router, routing};
use billing_api::{CHANGE_PLAN, Caller, Ending, Plan, subscription};
use durable::{Engine, Error, Secret};
use serde::Deserialize;

type Problem = (StatusCode, String);

pub fn routes(engine: Engine) -> Router {
    Router::new()
        .route("/subscriptions/{id}", routing::put(subscribe).delete(cancel))
        .route("/subscriptions/{id}/plan", routing::put(change_plan))
        .route("/subscriptions/{id}/ending", routing::get(ending))
        .with_state(engine)
}

/// The caller, from the headers that an authenticating proxy in front of this service would set.
struct SignedIn(Caller);

impl SignedIn {
    /// A tenant can name only its own runs.
    fn run_id(&self, id: &str) -> String {
        format!("{}/{id}", self.0.tenant)
    }
}

impl<S: Sync> FromRequestParts<S> for SignedIn {
    type Rejection = Problem;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Problem> {
        let header = |name: &str| {
            let value = request.headers.get(name).and_then(|value| value.to_str().ok());
            let value = value.filter(|value| !value.is_empty() && !value.contains('/')).map(str::to_owned);
            value.ok_or_else(|| (StatusCode::UNAUTHORIZED, format!("the header {name} must be a name without `/`\n")))
        };
        Ok(Self(Caller { tenant: header("x-tenant")?, user: header("x-user")? }))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewSubscription {
    email: String,
    plan: Plan,
    card: String,
}

/// The client chooses the id, so that it can repeat a request whose answer it never got.
async fn subscribe(
    State(engine): State<Engine>,
    caller: SignedIn,
    Path(id): Path<String>,
    Json(NewSubscription { email, plan, card }): Json<NewSubscription>,
) -> Result<StatusCode, Problem> {
    let start = subscription::start(&engine, caller.run_id(&id), email, plan, Secret::new(card));
    let run = start.context(caller.0).await.map_err(problem)?;
    Ok(if run.is_new() { StatusCode::CREATED } else { StatusCode::OK })
}

async fn change_plan(
    State(engine): State<Engine>,
    caller: SignedIn,
    Path(id): Path<String>,
    Json(plan): Json<Plan>,
) -> Result<Json<u32>, Problem> {
    subscription::handle(&engine, caller.run_id(&id)).request(CHANGE_PLAN, plan).await.map(Json).map_err(problem)
}

async fn cancel(State(engine): State<Engine>, caller: SignedIn, Path(id): Path<String>) -> Result<StatusCode, Problem> {
    subscription::handle(&engine, caller.run_id(&id)).cancel().await.map_err(problem)?;
    Ok(StatusCode::ACCEPTED)
}

/// Answers when the subscription has ended.
async fn ending(
    State(engine): State<Engine>,
    caller: SignedIn,
    Path(id): Path<String>,
) -> Result<Json<Ending>, Problem> {
    subscription::handle(&engine, caller.run_id(&id)).result().await.map(Json).map_err(problem)
}

fn problem(error: Error) -> Problem {
    let status = match error {
        Error::NotFound { .. } => StatusCode::NOT_FOUND,
        Error::Cancelled(_) | Error::Finished { .. } => StatusCode::GONE,
        Error::Conflict { .. } => StatusCode::CONFLICT,
        Error::Failed(_) | Error::InvalidArgument { .. } | Error::InvalidValue { .. } => {
            StatusCode::UNPROCESSABLE_ENTITY
        }
        _ => {
            eprintln!("a request failed: {error}");
            return (StatusCode::INTERNAL_SERVER_ERROR, "the request failed, and is safe to repeat\n".to_owned());
        }
    };
    (status, format!("{error}\n"))
}
