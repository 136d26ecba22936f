//! Starting a run.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::{Connection, PgConnection};
use uuid::Uuid;

use super::{Engine, Handle, detach};
use crate::model::placement::{Placement, placement_methods};
use crate::model::tags::tag_method;
use crate::model::{Claim, context, current_workflow, id};
use crate::round_trip::SecretKeys;
use crate::store::{CompareInputs, Found, NewRun, StartOptions, Write, WriteResult, is_transient};
use crate::telemetry::trace;
use crate::worker::{Completion, Wakeup};
use crate::{Error, RoundTrip, Signal, Workflow, WorkflowId};

/// A run that is about to be started, from a workflow's `start`. Await it, or make it part of a transaction
/// with [`in_tx`](Self::in_tx).
///
/// Starting is idempotent: the same id, workflow and input give the run that exists, whatever its status.
/// So a start whose outcome is unknown, because of an error or because its future was dropped, is safe to
/// repeat. Inputs are compared as the workflow would get them, so that holds after a parameter or a field has
/// been added with a default. Anything else under that id is an [`Error::Conflict`].
///
/// If another transaction has started the same id and not yet ended, this waits for it.
#[must_use = "a run is not started until this is awaited"]
pub struct Start<W: Workflow> {
    engine: Engine,
    id: WorkflowId,
    input: W::Input,
    placement: Placement,
    options: StartOptions,
    context: Option<Context>,
    /// Why a signal's payload or the context did not encode, if one did not.
    bad_value: Option<Error>,
}

struct Context {
    json: String,
    reencode: Reencode,
}

/// Decodes stored JSON as the type that it is now meant to be, and encodes it again.
type Reencode = fn(&str) -> Option<String>;

impl<W: Workflow> Start<W> {
    pub(crate) fn new(engine: &Engine, id: WorkflowId, input: W::Input) -> Self {
        Self {
            engine: engine.clone(),
            id,
            input,
            placement: Placement::default(),
            options: StartOptions::default(),
            context: None,
            bad_value: None,
        }
    }

    placement_methods!();
    tag_method!(options.tags);

    /// Also sends the run a signal, in the same commit, whether this start makes the run or finds it. With a
    /// [`dedupe_key`](Self::dedupe_key), that is the run which holds the key. Call it again for more signals, which are sent in
    /// that order.
    ///
    /// ```no_run
    /// # use durable::{Ctx, Engine, Failure, Signal, workflow};
    /// # #[workflow] async fn cart(cx: &mut Ctx<'_>, user: u64) -> Result<(), Failure> { Ok(()) }
    /// const ITEM: Signal<String> = Signal::new("item");
    /// # async fn example(engine: Engine) -> Result<(), durable::Error> {
    /// let run = cart::start(&engine, "cart-42", 42).with_signal(ITEM, "tea".to_owned()).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// Each start sends its signals once, so to repeat the start is to send them again. It fails with [`Error::Finished`] if
    /// the run with its id has finished. A run that is just about to finish accepts them and never reads them. It cannot be
    /// combined with [`debounce`](Self::debounce), since a run that is superseded would take its signals with it.
    pub fn with_signal<T>(mut self, signal: Signal<T>, payload: T) -> Self {
        match self.engine.encoding().encode(format_args!("payload of signal {:?}", signal.name), signal.codec, &payload)
        {
            Ok(json) => self.options.signals.push((signal.name, json)),
            Err(error) => drop(self.bad_value.get_or_insert(error)),
        }
        self
    }

    /// Gives the run a value that all its steps and descendants can read without its being passed, such as the tenant and the user. A
    /// run has one, of up to 16 KiB, and keeps it when it continues as new or is forked.
    ///
    /// ```no_run
    /// # use durable::{Ctx, Engine, Failure, RoundTrip, step, workflow};
    /// # use serde::{Deserialize, Serialize};
    /// #[derive(Serialize, Deserialize, RoundTrip)]
    /// struct Caller { tenant: String }
    ///
    /// #[step]
    /// async fn greet(#[context] caller: &Caller) -> Result<String, Failure> {
    ///     Ok(format!("Hello, {}", caller.tenant))
    /// }
    /// # #[workflow] async fn welcome(cx: &mut Ctx<'_>) -> Result<String, Failure> { greet(cx).await }
    ///
    /// # async fn example(engine: Engine) -> Result<(), durable::Error> {
    /// welcome::start(&engine, "welcome-7").context(Caller { tenant: "acme".to_owned() }).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// It is part of the input, so a start that repeats an id with another context is an [`Error::Conflict`].
    pub fn context<C: RoundTrip>(mut self, context: C) -> Self {
        let reencode = |stored: &str| context::encode(&context::decode::<C>(stored).ok()?).ok();
        match self.engine.encoding().with("context", |_| context::encode(&context)) {
            Ok(json) => self.context = Some(Context { json, reencode }),
            Err(error) => drop(self.bad_value.get_or_insert(error)),
        }
        self
    }

    /// Makes the run wait this long before it begins. Signals are kept meanwhile; `cancel` and `resume` end the wait.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.options.delay = Some(delay);
        self
    }

    /// [Cancels](Handle::cancel) the run if it has not finished this long after it was due to begin.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.options.deadline = Some(deadline);
        self
    }

    /// Starts nothing if an unfinished run of this workflow was started with the same key, and gives that run's
    /// handle instead, whatever its id and input. The key has up to 256 bytes.
    pub fn dedupe_key(mut self, key: impl fmt::Display) -> Self {
        self.options.dedupe_key = Some(key.to_string());
        self
    }

    /// [Delays](Self::delay) the run by `quiet`, and lets a later start of this workflow with the same key take its
    /// place until it is due. So a burst of starts makes one run, with the last input. The others end as `cancelled`,
    /// with [`FailureKind::Superseded`](crate::FailureKind::Superseded). Each start needs an id of its own.
    pub fn debounce(mut self, key: impl fmt::Display, quiet: Duration) -> Self {
        self.options.debounce_key = Some(key.to_string());
        self.delay(quiet)
    }

    /// Ends a [`debounce`](Self::debounce) this long after its first start, even if starts keep coming.
    pub fn debounce_at_most(mut self, longest: Duration) -> Self {
        self.options.debounce_at_most = Some(longest);
        self
    }

    /// Starts the run in the application's transaction: it exists if and only if that commits.
    ///
    /// Pass `&mut tx`, or the `tx` of a tx step. The transaction must be one that sqlx began, on the engine's
    /// database. Until it commits, the handle finds no run.
    ///
    /// # Errors
    ///
    /// A bad id, input, tag or payload, a conflict, a signal for a run that has finished and a connection with no
    /// transaction all leave the transaction usable.
    /// Under repeatable read or serializable, racing another start of the id is a serialization failure, as
    /// for any insert.
    pub async fn in_tx(self, tx: &mut PgConnection) -> Result<Handle<W>, Error> {
        let (engine, run) = self.check()?;
        if !tx.is_in_transaction() {
            return Err(Error::NoTransaction);
        }
        let found = engine.store().queue_in(tx, &run).await??;
        // The engine cannot tell when the caller commits. That is likely to be soon, so it wakes the workers now.
        engine.client.wakeups.broadcast(wakeup_for(&run));
        Ok(Handle::started(engine, found, None))
    }

    pub(super) fn check(self) -> Result<(Engine, NewRun), Error> {
        let Self { engine, id: WorkflowId(id), input, placement, options, context, bad_value } = self;
        current_workflow::forbid("start")?;
        id::check("workflow id", &id)?;
        placement.check()?;
        check(&options)?;
        bad_value.map_or(Ok(()), Err)?;
        let parameters = engine.encoding().encode(format_args!("input of `{}`", W::NAME), W::INPUT, &input)?;
        let input = context::join(parameters, context.as_ref().map(|context| context.json.as_str()));
        let (keys, reencode_context) = (engine.encoding().keys.clone(), context.map(|context| context.reencode));
        let is_same_input: Option<CompareInputs> =
            Some(Box::new(move |stored, given| is_same_input::<W>(&keys, reencode_context, stored, given)));
        let (run_id, name, trace) = (Uuid::now_v7(), W::NAME.into(), trace::current());
        Ok((engine, NewRun { id, run_id, name, placement, input, is_same_input, trace, options }))
    }
}

/// Whether the workflow would get the same from both inputs. A run that was started before there was a context matches any.
fn is_same_input<W: Workflow>(
    keys: &SecretKeys,
    reencode_context: Option<Reencode>,
    stored: &str,
    given: &str,
) -> bool {
    let is_same = |reencode: Reencode, stored: &str, given: &str| {
        let comparable = |json| keys.apply(|| reencode(json)).map(|json| keys.comparable(&json).into_owned());
        comparable(stored).is_some_and(|stored| Some(stored) == comparable(given))
    };
    let ((stored, stored_context), (given, given_context)) =
        (context::split(stored.into()), context::split(given.into()));
    is_same(|json| (W::INPUT.encode)(&(W::INPUT.decode)(json).ok()?, usize::MAX).ok(), &stored, &given)
        && stored_context.is_none_or(|stored| {
            reencode_context.zip(given_context).is_some_and(|(reencode, given)| is_same(reencode, &stored, &given))
        })
}

fn check(
    StartOptions { delay, deadline, dedupe_key, debounce_key, debounce_at_most, tags, signals }: &StartOptions,
) -> Result<(), Error> {
    Error::if_zero("deadline", *deadline)?;
    Error::if_zero("longest debounce", *debounce_at_most)?;
    tags.check()?;
    match (dedupe_key, debounce_key) {
        (Some(_), Some(_)) => Err(Error::invalid("start", "cannot be both deduplicated and debounced")),
        (_, Some(_)) if !signals.is_empty() => Err(Error::invalid(
            "start",
            "cannot be both debounced and given a signal, which would be lost if a later start superseded it",
        )),
        (_, None) if debounce_at_most.is_some() => {
            Err(Error::invalid("start", "has `debounce_at_most` and no `debounce`"))
        }
        (Some(key), None) => id::check_key("deduplication key", key),
        (None, Some(key)) => id::check_key("debounce key", key).and(Error::if_zero("debounce's quiet time", *delay)),
        (None, None) => Ok(()),
    }
}

impl<W: Workflow> IntoFuture for Start<W> {
    type Output = Result<Handle<W>, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let (engine, run) = self.check()?;
            let (found, completion) = detach(insert(engine.clone(), Arc::new(run))).await?;
            Ok(Handle::started(engine, found, completion))
        })
    }
}

impl<W: Workflow> fmt::Debug for Start<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Start").field("workflow", &W::NAME).field("id", &self.id).finish_non_exhaustive()
    }
}

/// Inserts the run. If this engine's worker can begin it at once, it is inserted already claimed.
///
/// The less usual ways are boxed. They would make this future many times as large, and it is copied as it is spawned.
async fn insert(engine: Engine, run: Arc<NewRun>) -> Result<(Found, Option<Completion>), Error> {
    let store = engine.store();
    if run.options != StartOptions::default() {
        return Box::pin(queue(&engine, &run)).await;
    }
    let reservation = match run.placement.limit_key {
        None => engine.reserve(&run.name, Some(run.placement.queue())).await,
        Some(_) => None,
    };
    let worker = reservation.as_ref().map(|reservation| reservation.worker_id());
    if worker.is_none() {
        engine.client.wakeups.announce_start();
    }
    let result = match store.write(&Arc::new(Write::Start { run: run.clone(), worker })).await {
        Ok(WriteResult::Claimed(token)) => {
            let (id, name, fresh_input) = (run.id.clone(), run.name.to_string(), Some(run.input.clone()));
            let claim = Claim {
                id,
                run_id: run.run_id,
                name,
                token,
                fresh_input,
                inbox_empty_at: Some(0),
                waited: Some(0.0),
                trace: run.trace.clone(),
                ..Claim::default()
            };
            return Ok((Found::made(&run), reservation.and_then(|reservation| reservation.resolve([claim]))));
        }
        Ok(result) => {
            reservation.and_then(|reservation| reservation.resolve([]));
            result
        }
        Err(error) if is_transient(&error) => {
            // The insert may have committed, with its claim. Dropping the reservation makes the worker check for such a
            // claim. It also frees the slot, since the retry may wait long for another transaction.
            drop(reservation);
            let write = Write::Start { run: run.clone(), worker: None };
            Box::pin(store.retry_briefly(|| store.write_alone(&write))).await?
        }
        Err(error) => return Err(error.into()),
    };
    if matches!(result, WriteResult::Duplicate) {
        return Box::pin(queue(&engine, &run)).await;
    }
    engine.client.wakeups.broadcast(Wakeup::DUE);
    Ok((Found::made(&run), None))
}

/// Inserts the run outside any batch, or finds the existing run that has its id or its deduplication key.
async fn queue(engine: &Engine, run: &NewRun) -> Result<(Found, Option<Completion>), Error> {
    let store = engine.store();
    let found = match run.may_signal_another() {
        // It must learn which run it signals before it commits, which takes a transaction of several statements.
        true => store.queue_all(std::slice::from_ref(run)).await??.remove(0),
        false => store.retry_briefly(|| store.queue(run)).await??,
    };
    engine.client.wakeups.broadcast(wakeup_for(run));
    Ok((found, None))
}

/// A debounced run is made due by the worker that drains wakes, and so is a suspended run that has been signalled.
fn wakeup_for(NewRun { options, .. }: &NewRun) -> Wakeup {
    if options.debounce_key.is_some() || !options.signals.is_empty() { Wakeup::WOKEN } else { Wakeup::DUE }
}
