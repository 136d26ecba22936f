//! Options that are constants, expressions or given by the call.

use std::future::pending;
use std::time::Duration;

use durable::{Attempt, Ctx, Failure, Rate, RateLimit, StepOptions, step, workflow};
use support::{World, failure, stall};

use super::{finished, output};
use crate::assert_has;

const MOMENT: Duration = Duration::from_millis(1);
const TWO: usize = 2;
const LIMIT: &str = "calls";

struct Config {
    retries: u32,
    timeout: String,
}

impl Config {
    #[step(retries = self.retries + 1, backoff = MOMENT)]
    async fn by_self(&self, #[attempt] attempt: &Attempt) -> Result<(), String> {
        Err(attempt.number().to_string())
    }
}

#[step(retries = TWO, backoff = MOMENT..MOMENT * 2, rate_limit = LIMIT)]
async fn by_constants(#[attempt] attempt: &Attempt) -> Result<(), String> {
    Err(attempt.number().to_string())
}

#[step(retries = config.retries + extra, backoff = "1ms", timeout = config.timeout)]
async fn by_state(#[state] config: &Config, #[attempt] attempt: &Attempt, extra: u32) -> Result<(), String> {
    if attempt.number() > config.retries + extra { pending().await } else { Err(String::new()) }
}

#[step]
async fn no_retries(#[attempt] attempt: &Attempt, word: String) -> Result<(), String> {
    Err(format!("{word} {}", attempt.number()))
}

#[tokio::test]
async fn options_come_from_constants_states_arguments_and_the_call() {
    #[workflow]
    async fn all(cx: &mut Ctx<'_>, retries: u32) -> Result<Vec<String>, Failure> {
        let mut results = vec![by_constants(cx).await, Config::by_self(cx).await, by_state(cx, 1).await];
        let more = || StepOptions::new().retries(retries).backoff("1ms..2ms");
        results.push(by_constants(cx.with_options(more())).await);
        results.push(no_retries(cx.with_options(more()), "again".to_owned()).await);
        results.push(no_retries(cx, "once".to_owned()).await);
        results.push(by_state(cx.with_options(StepOptions::new().timeout(MOMENT * 70)), 0).await);
        #[step(retries = retries, backoff = MOMENT, poll = MOMENT, #[attempt] attempt)]
        let inline: u32 = Some(if attempt.number() <= retries { Err("not yet")? } else { attempt.number() });
        Ok(results.into_iter().map(|it| it.unwrap_err().to_string()).chain([inline.to_string()]).collect())
    }
    let world = World::new().await;
    let builder = world.engine().register::<all>().declare(RateLimit::new(LIMIT).rate(Rate::per_second(1_000)));
    let engine = builder.state(Config { retries: 0, timeout: "50ms".to_owned() }).launch().await.unwrap();
    let expected =
        ["3", "2", "the step timed out after 50ms", "5", "again 5", "once 1", "the step timed out after 70ms", "5"];
    assert_eq!(output(all::start(&engine, "r", 4)).await, expected);
    assert_eq!(world.keys("r").await[3..6], ["by_constants#2", "no_retries", "no_retries#2"]);
}

#[tokio::test]
async fn an_option_that_cannot_work_stalls_the_run_before_the_step_and_never_a_replay() {
    #[step(timeout = config.timeout)]
    async fn configured(#[state] config: &Config) -> Result<u32, Failure> {
        Ok(config.retries)
    }
    struct Unique;
    #[step]
    async fn consumes(_: Unique) -> Result<(), Failure> {
        Err("tried".into())
    }
    #[workflow]
    async fn tuned(cx: &mut Ctx<'_>, options: String) -> Result<(), Failure> {
        configured(cx).await?;
        let options = match options.as_str() {
            "zero" => StepOptions::new().timeout(Duration::ZERO),
            "reversed" => StepOptions::new().backoff(MOMENT * 2..MOMENT),
            "retries" => StepOptions::new().retries(1),
            _ => StepOptions::new().retries(0).timeout("1h"),
        };
        consumes(cx.with_options(options), Unique).await
    }
    #[workflow]
    async fn waits(cx: &mut Ctx<'_>) -> Result<u32, Failure> {
        let value = configured(cx).await?;
        cx.receive(super::GO).await.map(|()| value)
    }
    let world = World::new().await;
    let launch = |timeout: &str| {
        world
            .engine()
            .register::<tuned>()
            .register::<waits>()
            .state(Config { retries: 7, timeout: timeout.into() })
            .launch()
    };
    let engine = launch("1m").await.unwrap();
    let start = async |options: &str| tuned::start(&engine, options, options.to_owned()).await.unwrap();
    assert_has!(stall(&start("zero").await).await, "step \"consumes\"", "`timeout` is 0ns");
    assert_has!(stall(&start("reversed").await).await, "`backoff` is 2ms..1ms");
    assert_has!(stall(&start("retries").await).await, "`retries`", "`Clone`");
    assert_eq!(failure(&start("sound").await).await.message(), "tried");
    let old = waits::start(&engine, "old").await.unwrap();
    world.until_suspended("old").await;
    engine.shutdown().await;

    let engine = launch("soon").await.unwrap();
    assert_has!(stall(&waits::start(&engine, "new").await.unwrap()).await, "`timeout` has \"soon\"");
    old.signal(super::GO, ()).await.unwrap();
    assert_eq!(finished(&old).await, 7);
}
