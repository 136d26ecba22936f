//! The ordinary ways to write steps and workflows.
#![deny(warnings, missing_docs)]

use std::fmt::Display;
use std::time::{Instant, SystemTime};

use durable::{Attempt, Ctx, Engine, Failure, RoundTrip, step, workflow};
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Serialize, Deserialize, RoundTrip)]
struct Tree<T> {
    value: T,
    children: Vec<Tree<T>>,
}

type Outcome<T> = Result<T, std::io::Error>;

mod billing {
    /// Documented, and visible only to its parent.
    #[durable::step]
    pub(super) async fn rate() -> anyhow::Result<f64> {
        Ok(1.5)
    }
}

/// A module that never names `step` but on a `let`, and shadows what an expansion might rely on.
#[allow(dead_code, non_camel_case_types)]
mod only_inline {
    use durable::{step, workflow};

    struct Result;
    struct Option;
    struct Ok;
    struct Some;

    #[workflow]
    pub async fn shadowed(context: &mut durable::Ctx<'_>, turn: u8) -> std::result::Result<u8, durable::Failure> {
        let (value, moved) = (1, 2);
        #[step]
        let step = turn + value + moved;
        std::result::Result::Ok(step)
    }
}

#[cfg(unix)]
#[step]
async fn platform() -> Outcome<bool> {
    Ok(true)
}

#[step]
#[cfg(not(unix))]
async fn platform() -> Outcome<bool> {
    Ok(false)
}

#[step]
async fn grow<T>(value: T) -> Outcome<Tree<T>>
where
    Tree<T>: RoundTrip,
{
    Ok(Tree { value, children: Vec::new() })
}

#[step]
async fn describe<'a, const N: usize>(items: &'a [u8; N], label: impl Display, cx: u8) -> Result<Value, &'static str> {
    Ok(Value::from(format!("{items:?} {label} {cx}")))
}

#[step]
async fn verdict(#[attempt] attempt: &Attempt, mut count: u32) -> Result<Result<u32, String>, Failure> {
    count += attempt.number();
    Ok(Ok(count))
}

#[step]
async fn sleep() -> Outcome<()> {
    Ok(())
}

macro_rules! constant_step {
    ($name:ident: $ty:ty = $value:expr, $timeout:literal, $retries:expr) => {
        #[step(timeout = $timeout, retries = $retries)]
        async fn $name(_: &$ty) -> Result<$ty, Failure> {
            Ok($value)
        }
    };
}
constant_step!(answer: u8 = 42, "1s", 2);

#[workflow]
async fn everything(cx: &mut Ctx<'_>, r#type: String, mut count: u32) -> anyhow::Result<Tree<Value>> {
    #[step]
    async fn nested() -> Outcome<SystemTime> {
        Ok(SystemTime::now())
    }
    nested(cx).await?;
    billing::rate(cx).await?;
    platform(cx).await?;
    sleep(cx).await?;
    answer(cx, &0).await?;
    strict::echo(cx, 1.5_f32).await?;
    only_inline::shadowed(cx, 1).await?;
    count += verdict(cx, count).await?.unwrap_or(0);

    #[step]
    let _drawn = (SystemTime::now(), fastrand::u32(..=count), uuid::Uuid::new_v4());
    #[step(name = "first")]
    let Some(_first) = r#type.chars().next() else {
        anyhow::bail!("empty")
    };

    #[durable(nondeterministic)]
    let mut began = Instant::now();
    #[durable(nondeterministic)]
    println!("{:?}", began.elapsed());
    #[durable(nondeterministic)]
    began = Instant::now();
    tokio::join!(async {
        #[durable(nondeterministic)]
        let _ = began.elapsed();
    });

    let described = describe(cx, &[1, 2], &r#type, 3).await?;
    Ok(grow(cx, described).await?)
}

type Lookup<T> = Result<T, std::io::Error>;

#[step(poll = "5s..1m")]
async fn first_of<T: durable::RoundTrip + Clone + Sync>(items: &[T], skipped: usize) -> Lookup<Option<T>> {
    Ok(items.get(skipped).cloned())
}

#[durable::tx_step(poll = "5s", late = "skip", timeout = "1s")]
async fn settled(tx: &mut sqlx::PgConnection, id: String) -> anyhow::Result<std::option::Option<()>> {
    Ok(sqlx::query("SELECT $1").bind(id).fetch_optional(tx).await?.map(drop))
}

#[workflow]
async fn polls(cx: &mut Ctx<'_>, id: String) -> Result<u8, Failure> {
    settled(cx, id).await?;
    first_of(cx, &[1, 2], 1).await
}

/// Every call gives a future that a handler can hold.
fn _calls_are_send(engine: Engine, mut tx: sqlx::PgTransaction<'static>, id: String) {
    tokio::spawn(async move {
        everything::start(&engine, &id, String::new(), 1).in_tx(&mut tx).await?;
        everything::start(&engine, uuid::Uuid::nil(), String::new(), 1).in_tx(&mut *tx).await?;
        everything::resume(&engine, id.as_str()).await?.supply("rate", 1.5).await?;
        strict::welcome::handle(&engine, id).result().await?;
        engine.shutdown().await;
        Engine::builder(sqlx::PgPool::connect_lazy("")?).register::<everything>().launch().await
    });
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    assert_eq!(verdict::body(&Attempt::for_test(2), 1).await.unwrap(), Ok(3));
    assert_eq!(billing::rate::body().await.unwrap(), 1.5);
}
