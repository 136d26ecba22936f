//! Errors as HTTP responses.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use durable::Error;

pub struct Problem(StatusCode, String);

impl Problem {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self(status, message.to_string())
    }

    fn internal(error: impl std::fmt::Display) -> Self {
        eprintln!("a request failed: {error}");
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "the request failed, and is safe to repeat")
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Failed(refusal) => return Self::new(StatusCode::UNPROCESSABLE_ENTITY, refusal),
            Error::NotFound { .. } | Error::UnknownToken => StatusCode::NOT_FOUND,
            Error::LateToken => StatusCode::GONE,
            Error::Conflict { .. } | Error::Finished { .. } => StatusCode::CONFLICT,
            Error::InvalidArgument { .. } | Error::InvalidValue { .. } => StatusCode::UNPROCESSABLE_ENTITY,
            _ => return Self::internal(error),
        };
        Self::new(status, error)
    }
}

impl From<sqlx::Error> for Problem {
    fn from(error: sqlx::Error) -> Self {
        // Class 22 is a value that Postgres cannot take, such as text with a NUL.
        match error.as_database_error().filter(|error| error.code().is_some_and(|code| code.starts_with("22"))) {
            Some(refusal) => Self::new(StatusCode::UNPROCESSABLE_ENTITY, refusal.message()),
            None => Self::internal(error),
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.0, self.1 + "\n").into_response()
    }
}
