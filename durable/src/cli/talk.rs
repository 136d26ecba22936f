//! `request` and `complete`.

use serde_json::value::RawValue;

use super::arguments::{Complete, Database, Request};
use super::input;
use super::problem::{Code, Problem, Result};
use super::screen::Screen;
use crate::Error;

pub async fn request(database: &Database, screen: Screen, request: Request) -> Result {
    let Request { id, name, payload, wait, author } = request;
    let (payload, admin, by) = (input::json(&payload)?, database.admin().await?, author.operator());
    let answer = match tokio::time::timeout(wait, admin.request(&id, name, payload, &by)).await {
        Ok(Err(Error::Failed(failure))) => {
            return Err(Problem::new(Code::Failed, format!("the request was refused: {failure:#}")));
        }
        Ok(answer) => answer.map_err(|error| author.in_doubt(error))?,
        Err(_) => {
            let message = format!(
                "there was no answer within {wait:?}. The request stays with the run, and `show` says what that waits for. \
                 To wait again, add --dedupe-key {}",
                author.key()
            );
            return Err(Problem::new(Code::Failed, message));
        }
    };
    screen.json(&RawValue::from_string(answer).map_err(|why| Error::Decode { id, reason: why.to_string() })?)
}

pub async fn complete(database: &Database, screen: Screen, complete: Complete) -> Result {
    let Complete { token, payload, fail, author } = complete;
    let (payload, admin, by) = (input::json(&payload)?, database.admin().await?, author.operator());
    let was_first = match fail {
        Some(message) => admin.fail(&token, &message, &by).await,
        None => admin.complete(&token, &payload, &by).await,
    }?;
    screen.done(if was_first {
        "The callback is completed."
    } else {
        "The callback had been completed already, and stays as it was."
    })
}
