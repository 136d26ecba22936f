//! Error responses: a status, and a message as JSON.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::Error;

pub(super) type Reply<T = Value> = Result<Json<T>, Refusal>;

pub(super) struct Refusal(pub StatusCode, pub String);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match &error {
            Error::NotFound { .. } | Error::UnknownSchedule { .. } => StatusCode::NOT_FOUND,
            Error::InvalidArgument { .. } | Error::InvalidValue { .. } => StatusCode::BAD_REQUEST,
            Error::Refused { .. }
            | Error::Conflict { .. }
            | Error::Failed(_)
            | Error::Finished { .. }
            | Error::Stalled { .. } => StatusCode::CONFLICT,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self(status, error.to_string())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(json!({ "error": self.1 }))).into_response()
    }
}
