//! The check that a request may make changes, and who is making it.

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use serde::Deserialize;

use super::Dashboard;
use super::refusal::Refusal;
use crate::admin::{Admin, Operator};

/// Proof that the request may make changes. The handlers reach the engine only through this extractor, so none of
/// them can skip the check.
pub(super) struct Authorized(pub Admin, pub Operator);

impl FromRequestParts<Dashboard> for Authorized {
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, dashboard: &Dashboard) -> Result<Self, Refusal> {
        let refuse = |why: &str| Err(Refusal(StatusCode::FORBIDDEN, why.to_owned()));
        if !dashboard.allows_actions {
            return refuse("this dashboard is read-only");
        } else if !is_same_origin(&request.headers) {
            return refuse("the request did not come from the dashboard's own page");
        }
        let operator = request.extensions.get::<Operator>().cloned();
        Ok(Self(dashboard.admin.clone(), operator.unwrap_or_else(|| Operator::new("dashboard"))))
    }
}

/// Guards against cross-site request forgery. A form cannot send our custom header, but another site's script can if
/// the application's CORS policy allows it, so the origin that the browser reports is checked too.
fn is_same_origin(headers: &HeaderMap) -> bool {
    let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    headers.contains_key("x-durable-action")
        && match (text("sec-fetch-site"), text(header::ORIGIN.as_str())) {
            (Some(site), _) => site == "same-origin",
            (None, Some(origin)) => origin.split_once("://").is_some_and(|(_, host)| Some(host) == text("host")),
            (None, None) => true,
        }
}

/// The body of a request that makes a change.
#[derive(Deserialize)]
pub(super) struct Change<T> {
    reason: Option<String>,
    /// The page sends the same key again if it has had no answer.
    dedupe_key: Option<String>,
    #[serde(flatten)]
    what: T,
}

impl<T> Change<T> {
    pub fn by(self, operator: Operator) -> (T, Operator) {
        let operator = self.reason.into_iter().fold(operator, Operator::because);
        (self.what, self.dedupe_key.into_iter().fold(operator, Operator::dedupe_key))
    }
}
