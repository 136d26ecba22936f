//! The attributes, which are documented here so that their examples can use the library, and what they expand to.
//!
//! An expansion calls whatever a user's program can, so this is a top layer, and may use `engine` and all below it.

#[doc(hidden)]
pub mod private;

/// Makes an async function a workflow.
///
/// The function takes `&mut Ctx<'_>` first, and returns `Result<T, E>` with `T: RoundTrip` and
/// `E: Into<Failure>`. Beside it comes an empty enum of the same name, which is what you
/// [`register`](crate::Builder::register), and which has:
///
/// | Function | Gives |
/// |---|---|
/// | `start(&engine, id, inputs..)` | a [`Start`](crate::Start), to await or to join to a transaction |
/// | `resume(&engine, id).await` | a [`Handle`](crate::Handle), having continued the run now if nobody holds it. A stalled run is tried again, and a finished one is left as it is |
/// | `handle(&engine, id)` | a [`Handle`](crate::Handle), without asking the database |
/// | `schedule(name, inputs..)` | a [`Schedule`](crate::Schedule), to give a timing and declare |
/// | `child(cx, inputs..)` | in a workflow, a [`StartChild`](crate::StartChild), to await, start or detach |
/// | `continue_as_new(cx, inputs..).await` | in this workflow, nothing: the run starts over with this input and an empty history, keeping its id and unread signals |
///
/// A module of that name would clash with the enum: `mod checkout; use checkout::checkout;` does not compile.
///
/// # Options
///
/// | Option | Meaning |
/// |---|---|
/// | `name = "checkout"` | the name under which runs are stored; the function's by default |
/// | `retired = ["old_step"]` | steps that have been removed, and that runs in flight may have recorded |
/// | `strict` | after an edit, nothing runs in a run's past and no recorded step is passed over, unless `late`, `retired` or a patch says so. Without it, a run stalls only if it would run one step late twice, run one late while passing over another, or pass over a later call of a step that it still calls |
/// | `keep_history` | continuing as new keeps the old history, in the views `past_runs` and `past_steps`, for as long as a completed run is kept |
/// | `declare` | the function has no body, and is only [declared](#declarations) |
/// | `implements = api::checkout` | the function is the body of that declaration |
/// | `crate = path` | where this library is, if not at `::durable` |
///
/// # Input
///
/// The other parameters are owned `RoundTrip` values, stored as one JSON object keyed by their names. A run
/// whose input has a key that the workflow does not know, or lacks one that it needs, stalls. To change a
/// workflow that has runs in flight, use `#[input(..)]`:
///
/// ```
/// use durable::{Ctx, Failure, workflow};
///
/// #[workflow(name = "greet")]
/// async fn welcome(
///     cx: &mut Ctx<'_>,
///     #[input(rename = "who")] name: String,
///     #[input(default)] vip: bool,
///     #[input(default = 1)] times: usize,
/// ) -> Result<String, Failure> {
///     Ok(format!("{} {name}. ", if vip { "Dear" } else { "Hello" }).repeat(times))
/// }
/// ```
///
/// # Declarations
///
/// A declaration has all the functions above and no body, so a crate can start the workflow without linking its steps. It holds `name` and
/// `#[input]`. The implementation holds the other options, is what you register, and must have the same parameters and result.
///
/// ```
/// use durable::{Ctx, Failure, workflow};
///
/// mod api {
///     #[durable::workflow(declare)]
///     pub async fn double(cx: &mut durable::Ctx<'_>, n: u32) -> Result<u32, durable::Failure>;
/// }
///
/// #[workflow(implements = api::double)]
/// async fn double(cx: &mut Ctx<'_>, n: u32) -> Result<u32, Failure> {
///     Ok(n * 2)
/// }
/// ```
///
/// # Determinism
///
/// Reading the clock, drawing random numbers or UUIDs, spawning, tokio's `sleep` and `timeout`, and `select!`
/// without `biased;` are compile errors in the body, outside its steps. The check goes by names and cannot see
/// into helpers. `#[durable(nondeterministic)]` on a statement turns it off there.
///
/// # Inline steps
///
/// In the workflow's body, `#[step]` and `#[tx_step(tx)]` also go on a `let`. The variable names the step,
/// and the initialiser is its body. There, `?` and `return` leave only the step, whose failure then leaves
/// the workflow. The initialiser cannot change or move what it captures, since a replay skips it.
///
/// ```
/// use durable::{Ctx, Failure, step, tx_step, workflow};
/// # struct Bank;
/// # impl Bank { async fn rate(&self, _key: &str) -> std::io::Result<f64> { Ok(1.1) } }
///
/// #[workflow]
/// async fn convert(cx: &mut Ctx<'_>, euros: f64) -> Result<i64, Failure> {
///     #[step(retries = 3, #[state] bank: &Bank, #[attempt] attempt)]
///     let rate = bank.rate(attempt.idempotency_key()).await?;
///
///     #[tx_step(tx)]
///     let line: i64 = sqlx::query_scalar("INSERT INTO ledger (dollars) VALUES ($1) RETURNING id")
///         .bind(euros * rate)
///         .fetch_one(&mut **tx)
///         .await?;
///     Ok(line)
/// }
/// ```
pub use durable_postgres_macros::workflow;

/// Makes an async function a step, which runs at least once, and never again after its result is recorded.
///
/// The function returns `Result<T, E>` with `T: RoundTrip` and `E: Into<Failure>`. A workflow calls it with
/// its context first, and gets `Result<T, Failure>`. The function as written is `name::body`, for unit tests.
///
/// A method that takes `&self` is called as `Type::name(cx, ..)`, and gets the engine's state of its type. As written it is `name_body`.
///
/// A crash between a step's effect and its checkpoint runs the step again, so give the service that it calls
/// the [idempotency key](crate::Attempt::idempotency_key).
///
/// ```
/// use durable::{Attempt, Ctx, Failure, step, workflow};
/// # struct Gateway;
/// # impl Gateway { async fn charge(&self, cents: i64, _: &str) -> std::io::Result<String> { Ok(format!("paid {cents}")) } }
///
/// #[step(name = "charge", retries = 5, backoff = "1s..1m", timeout = "20s")]
/// async fn charge_card(#[state] gateway: &Gateway, #[attempt] attempt: &Attempt, cents: i64) -> std::io::Result<String> {
///     gateway.charge(cents, attempt.idempotency_key()).await
/// }
///
/// #[workflow]
/// async fn pay(cx: &mut Ctx<'_>, cents: i64) -> Result<String, Failure> {
///     charge_card(cx, cents).await
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let receipt = charge_card::body(&Gateway, &Attempt::for_test(1), 250).await;
/// assert_eq!(receipt.unwrap(), "paid 250");
/// # }
/// ```
///
/// # Options
///
/// | Option | Meaning |
/// |---|---|
/// | `name = "charge"`, or just `"charge"` | what the step's key is made from; the function's name by default. Letters, digits, `_`, `-`, `.` and `:`, up to 128 bytes |
/// | `retries = 5` | how many more attempts may follow an error, a panic or a timeout; none by default |
/// | `backoff = "1s..1m"` | the wait between attempts, which doubles through this range with jitter. This is the default; `"5s"` is a fixed wait. The run holds no slot while it waits |
/// | `retry_if = is_transient` | a function or closure from `&E` to `bool` that picks the errors to retry. Timeouts and panics do not pass through it |
/// | `poll = "5s..1m"` | the step looks until it finds something, as [below](#polling). The interval grows as `backoff` does |
/// | `timeout = "20s"` | how long one attempt may take; unlimited by default |
/// | `heartbeat = "30s"` | how long an attempt may go without a [heartbeat](crate::Attempt::heartbeat) before it has timed out |
/// | `at_most_once` | the step's beginning is committed before its body runs. If it is then cut off, it fails as [`Interrupted`](crate::FailureKind::Interrupted). `retries` apply only to the errors that it returns |
/// | `batch = 256` | the body takes up to this many calls at once, from any runs, as [below](#batches) |
/// | `rate_limit = "mail"` | the [`RateLimit`](crate::RateLimit) from which each attempt takes a token. The run stalls if none of that name has been declared |
/// | `limit_key = order.tenant` | an expression over the caller's arguments, of a `Display` type: the key for that limit's rate per key. The run's own limit key by default |
/// | `late = "skip"`, `late = "run"` | what a run does whose history already goes on beyond a new call: records `T::default()` without running it, or catches up as often as it comes |
/// | `crate = path` | where this library is, if not at `::durable` |
///
/// `retries`, `backoff`, `poll`, `timeout` and `heartbeat` also take an expression, which may use the step's arguments, its states and
/// `self`. A call can override `retries`, `backoff` and `timeout` with [`Ctx::with_options`](crate::Ctx::with_options). `rate_limit` also takes a constant.
///
/// # Parameters
///
/// | Parameter | Meaning |
/// |---|---|
/// | `#[state] gateway: &Gateway` | supplied from [`Builder::state`](crate::Builder::state). The [`Engine`](crate::Engine) is always available |
/// | `#[context] caller: &Caller` | supplied from the run's [context](crate::Start::context). A run that has none stalls, unless this is an `Option<&Caller>` |
/// | `#[attempt] attempt: &Attempt` | supplied; see [`Attempt`](crate::Attempt) |
/// | any other | passed by the caller. If it is `Serialize`, a hash of it is recorded, and a replay that passes something else stalls. An owned one must be `Clone` if the step has retries or polls |
/// | `#[unchecked] trace: &Trace` | passed by the caller, and left out of that hash |
///
/// A `&mut` parameter is refused: a replay would lose its changes.
///
/// # Polling
///
/// With `poll`, the function returns `Result<Option<T>, E>`, and the workflow gets `Result<T, Failure>`. After `None` the
/// step looks again later. The run holds no slot meanwhile, its history does not grow, and a cancellation or its deadline
/// ends the wait.
///
/// ```
/// use durable::{Ctx, Failure, step, workflow};
/// # async fn ask_carrier(_: &str) -> std::io::Result<Option<String>> { Ok(None) }
///
/// #[step(poll = "5s..1m", retries = 3)]
/// async fn delivered(id: &str) -> std::io::Result<Option<String>> {
///     ask_carrier(id).await
/// }
///
/// #[workflow]
/// async fn track(cx: &mut Ctx<'_>, id: String) -> Result<String, Failure> {
///     delivered(cx, &id).await
/// }
/// ```
///
/// `None` is not a failed attempt, and renews the step's `retries`, which thus count the failures in a row. `timeout` and
/// `rate_limit` apply to each look.
///
/// # Batches
///
/// With `batch`, the body takes a slice of calls as its only argument, and returns one result for each, in order. A workflow still
/// makes one call and gets one result.
///
/// ```
/// use durable::{Attempt, Ctx, Failure, step, workflow};
/// # async fn bulk_api(_: &[String], keys: &[&str]) -> Result<Vec<u64>, Failure> { Ok(vec![0; keys.len()]) }
///
/// #[step(batch = 100, retries = 3)]
/// async fn send(#[attempt] attempts: &[Attempt], addresses: &[String]) -> Result<Vec<u64>, Failure> {
///     let keys: Vec<&str> = attempts.iter().map(Attempt::idempotency_key).collect();
///     bulk_api(addresses, &keys).await
/// }
///
/// #[workflow]
/// async fn welcome(cx: &mut Ctx<'_>, address: String) -> Result<u64, Failure> {
///     send(cx, address).await
/// }
/// ```
///
/// If a plain step's body fails, that is a failed attempt of every call in the batch. A [tx step](macro@tx_step)'s batch is rolled back and
/// divided instead, until the failure belongs to one call.
pub use durable_postgres_macros::step;

/// Makes an async function a step whose writes commit together with its checkpoint: exactly once.
///
/// It is a [`#[step]`](macro@step) with one more supplied parameter, of type `&mut PgTransaction<'_>` or
/// `&mut PgConnection`, and one more option, `isolation`: `"read committed"` (the default),
/// `"repeatable read"` or `"serializable"`. Owned arguments must be `Clone`. It takes neither `heartbeat` nor `at_most_once`.
///
/// ```
/// use durable::{Failure, tx_step};
///
/// #[tx_step(isolation = "serializable")]
/// async fn reserve(tx: &mut sqlx::PgTransaction<'_>, sku: &str) -> Result<(), Failure> {
///     let taken = sqlx::query("UPDATE stock SET units = units - 1 WHERE sku = $1 AND units > 0")
///         .bind(sku)
///         .execute(&mut **tx)
///         .await?;
///     if taken.rows_affected() == 0 {
///         return Err(Failure::permanent("out of stock"));
///     }
///     Ok(())
/// }
/// ```
///
/// | When the step | Then |
/// |---|---|
/// | returns `Ok` | its writes and its checkpoint commit. An error at commit, from a deferred constraint, is the step's error |
/// | polls, and finds nothing | its writes roll back, and it looks again later in a new transaction |
/// | returns `Err`, panics or times out | its writes roll back, and it is retried or its failure recorded, as for any step |
/// | meets a serialization failure, a deadlock or an outage | the whole transaction runs again, whatever `retries` says. Return such errors with `?`, so that they can be recognised |
/// | is left unpolled by its workflow while the transaction is open | the transaction is ended to free its locks, and runs again later |
/// | sends `COMMIT` or `ROLLBACK` itself | its writes so far roll back, and the run stalls. A nested `begin()` is fine |
///
/// So the body may run more than once, and should do nothing but work on its transaction.
pub use durable_postgres_macros::tx_step;
