//! A user's crate with every lint turned up, in which the expansions must raise none.
#![deny(
    warnings,
    missing_docs,
    missing_debug_implementations,
    rust_2018_idioms,
    unused_qualifications,
    unreachable_pub
)]
#![deny(clippy::pedantic)]
#![forbid(unsafe_code)]

use flows::__private::serde::{Deserialize, Serialize};
use flows::{Attempt, Ctx, Failure, RoundTrip, step, tx_step, workflow};

/// A connection, which a crate without sqlx can name only through the library.
type Connection = flows::__private::sqlx::PgConnection;

/// Greets.
///
/// # Errors
///
/// If nobody is there.
#[step(crate = flows, rate_limit = "greetings", limit_key = name, retries = 2, backoff = "10ms..1s", timeout = "1m", retry_if = |error: &String| error.is_empty())]
pub async fn greet(
    #[state] greeting: &String,
    #[attempt] attempt: &Attempt,
    name: String,
    times: u8,
) -> Result<String, String> {
    if name.is_empty() {
        return Err("nobody".to_owned());
    }
    Ok(format!("{greeting} {name} {times} {}", attempt.number()))
}

/// Gives back what it is given.
///
/// # Errors
///
/// Never.
#[step(crate = flows)]
pub async fn echo<T: RoundTrip>(value: T) -> Result<T, Failure> {
    Ok(value)
}

#[tx_step(crate = flows, isolation = "serializable")]
async fn touch(_tx: &mut Connection, _ignored: &str, (left, right): (u8, u8)) -> Result<u8, Failure> {
    Ok(left + right)
}

/// Uses every form.
///
/// # Errors
///
/// If a step fails.
#[workflow(crate = flows, retired = ["wave"])]
pub async fn welcome(
    cx: &mut Ctx<'_>,
    name: String,
    #[input(default = 1)] times: u8,
    #[input(rename = "cc")] copies: Vec<String>,
    note: Option<String>,
    _unused: bool,
) -> Result<String, Failure> {
    let text = greet(cx, name, times).await?;
    let sum = touch(cx, "", (1, 2)).await?;
    #[step(retries = 1, #[attempt] attempt, #[state] greeting: &String)]
    let length = text.len() + attempt.key().len() + greeting.len() + copies.len();
    #[tx_step(_tx)]
    let doubled: usize = length * 2;
    #[step("nothing")]
    let () = ();
    echo(cx, format!("{text} {sum} {doubled} {note:?}")).await
}

/// Has no input, and is not `pub`.
#[workflow(crate = flows)]
async fn idle(_cx: &mut Ctx<'_>) -> Result<(), Failure> {
    Ok(())
}

/// An error of the user's own.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, RoundTrip, flows::TypedFailure)]
#[serde(crate = "flows::__private::serde")]
#[durable(crate = flows)]
#[failure(crate = flows)]
pub struct Busy;

impl std::fmt::Display for Busy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("busy")
    }
}

/// A client.
#[derive(Clone, Copy, Debug)]
pub struct Client {
    retries: u8,
}

impl Client {
    /// Calls.
    ///
    /// # Errors
    ///
    /// Never.
    #[step(crate = flows, at_most_once, retries = self.retries, heartbeat = std::time::Duration::from_secs(5))]
    pub async fn call(&self, #[context] tenant: Option<&String>, text: String) -> Result<String, Failure> {
        Ok(format!("{tenant:?} {text} {}", self.retries))
    }
}

/// Is declared here.
#[workflow(crate = flows, declare)]
pub async fn declared(cx: &mut Ctx<'_>, text: String) -> Result<String, Failure>;

/// Has no input.
#[workflow(crate = flows, declare)]
pub async fn declared_bare(cx: &mut Ctx<'_>) -> Result<(), Failure>;

/// Is implemented here.
///
/// # Errors
///
/// If its step fails.
#[workflow(crate = flows, implements = declared)]
pub async fn implemented(cx: &mut Ctx<'_>, text: String) -> Result<String, Failure> {
    Client::call(cx, text).await
}

#[workflow(crate = flows, implements = declared_bare)]
async fn implemented_bare(_cx: &mut Ctx<'_>) -> Result<(), Failure> {
    Ok(())
}

/// Registers this crate's workflows.
pub fn register(builder: flows::Builder) -> flows::Builder {
    builder.register::<implemented_bare>().register::<welcome>().register::<idle>().state("Hello".to_owned())
}
