//! The workloads, on each engine in turn.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use tokio::time::sleep;

use crate::engines::{Contender, Dbos, Deposits, Durable, Durare, bodies, new_ticket, next_body};
use crate::latency::{Latency, offer};
use crate::load::{Done, PATIENCE, TASKS, Until, drive, median, new_id};
use crate::proxy::{Proxy, parse_delay};
use crate::report::{self, Row};
use crate::stage::{ACCOUNTS, Stage};
use crate::{machine, name, or_all};

const WARM_UP_TIME: Duration = Duration::from_secs(1);
pub const WARM_UP: Until = Until::Elapsed(WARM_UP_TIME);

#[derive(Args)]
pub struct Options {
    /// By default, all
    workloads: Vec<Workload>,
    /// By default, all
    #[arg(long, value_delimiter = ',')]
    engines: Vec<Engine>,
    /// Each figure is the median of this many
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// How long `direct` and `tx` last, and the load of `--latency`
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..=3600))]
    seconds: u64,
    /// Adds this many milliseconds, such as 1ms or 0.5, to each round trip between an engine and Postgres
    #[arg(long, value_parser = parse_delay)]
    delay: Option<Duration>,
    /// Also gives a workflow's p99 latency at half of the engine's own full rate, except in `chain` and `wake`
    ///
    /// Workflows arrive on a fixed schedule. Each counts from when it was due until its result, or in `queued` until
    /// the body of its last step.
    #[arg(long)]
    latency: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Workload {
    /// 64 tasks each start and await a workflow of 3 steps
    Direct,
    /// 64 tasks enqueue 3,000 of those (600 on harvest) through a client, for one worker
    Queued,
    /// One workflow of 1,000 steps
    Chain,
    /// As `direct`, with 3 tx steps that each update one of 10,000 rows
    Tx,
    /// The same work, with durable's steps batched
    TxBatch,
    /// As `tx-batch`, with every step updating the same row
    TxHot,
    /// From a client's enqueue to the first step on an idle worker
    Wake,
}

impl Workload {
    /// How its steps deposit, if they are tx steps.
    fn deposits(self) -> Option<Deposits> {
        let (is_batched, accounts) = match self {
            Self::Tx => (false, ACCOUNTS),
            Self::TxBatch => (true, ACCOUNTS),
            Self::TxHot => (true, 1),
            _ => return None,
        };
        Some(Deposits { is_batched, accounts })
    }

    /// Its figure in workflows a second, if that is a rate.
    fn rate(self, figure: f64) -> Option<f64> {
        match self {
            Self::Direct | Self::Queued => Some(figure),
            Self::Tx | Self::TxBatch | Self::TxHot => Some(figure / 3.0),
            Self::Chain | Self::Wake => None,
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Engine {
    Durable,
    Dbos,
    Durare,
    #[cfg(feature = "harvest")]
    Harvest,
}

/// What all the measurements have in common.
pub struct Conditions {
    pub time: Duration,
    pub proxy: Option<Proxy>,
    pub has_latency: bool,
}

pub struct Measured {
    pub figure: f64,
    /// The percentage of a core that the engine and its backends use while idle.
    pub idle: Option<f64>,
    pub latency: Option<Latency>,
}

pub async fn run(Options { workloads, engines, rounds, seconds, delay, latency }: Options) -> Result<()> {
    let (workloads, engines, time) = (or_all(workloads), or_all(engines), Duration::from_secs(seconds));
    // It keeps the server up between measurements.
    let first = Stage::new().await?;
    println!("Postgres {} on {}", first.text("SHOW server_version").await?, machine::describe()?);
    let proxy = delay.map(|delay| Proxy::start(first.url(), delay)).transpose()?;
    if let Some(proxy) = &proxy {
        println!("{}", proxy.describe(first.url()).await?);
    }
    let conditions = Conditions { time, proxy, has_latency: latency };
    let row =
        |workload: &Workload| Row { workload: *workload, cells: engines.iter().map(|it| (*it, vec![])).collect() };
    let mut rows: Vec<Row> = workloads.iter().map(row).collect();
    for round in 1..=rounds {
        for Row { workload, cells } in &mut rows {
            for (engine, figures) in cells {
                let measured = match engine {
                    Engine::Durable => measure::<Durable>(*workload, &conditions).await,
                    Engine::Dbos => measure::<Dbos>(*workload, &conditions).await,
                    Engine::Durare => measure::<Durare>(*workload, &conditions).await,
                    #[cfg(feature = "harvest")]
                    Engine::Harvest => measure::<crate::engines::Harvest>(*workload, &conditions).await,
                }?;
                if let Some(measured) = measured {
                    eprintln!("round {round}: {} on {}: {:.2}", name(workload), name(engine), measured.figure);
                    if let Some(Latency { offered, samples, p50, p99, .. }) = measured.latency {
                        eprintln!("  at {offered:.0} workflows/s: p50 {p50:.2} ms, p99 {p99:.2} ms, of {samples}");
                    }
                    figures.push(measured);
                }
            }
        }
    }
    print!("\n{}\n{}", report::table(&rows), report::chart(&rows));
    if let Some(table) = report::latency_table(&rows) {
        print!("\n{table}");
    }
    Ok(())
}

/// `None` if the engine cannot do it.
pub async fn measure<C: Contender>(workload: Workload, conditions: &Conditions) -> Result<Option<Measured>> {
    if workload.deposits().is_some() && !C::HAS_TX_STEPS {
        return Ok(None);
    }
    let (stage, bodies_before, time) = (Stage::new().await?, bodies(), conditions.time);
    let url = match &conditions.proxy {
        Some(proxy) => proxy.url(stage.url())?,
        None => stage.url().to_owned(),
    };
    let engine = Arc::new(C::launch(&url, matches!(workload, Workload::Queued | Workload::Wake)).await?);
    let mut idle = None;
    let (figure, mut runs) = match workload {
        Workload::Direct => {
            let (warm, done) = (direct(&engine, WARM_UP).await?, direct(&engine, Until::Elapsed(time)).await?);
            (done.per_second(), warm.calls + done.calls)
        }
        Workload::Tx | Workload::TxBatch | Workload::TxHot => {
            let how = workload.deposits().unwrap_or(Deposits::ORDINARY);
            let (warm, done) =
                (deposit(&engine, how, WARM_UP).await?, deposit(&engine, how, Until::Elapsed(time)).await?);
            (3.0 * done.per_second(), warm.calls + done.calls)
        }
        Workload::Queued => {
            let (mut warm, began) = (0, Instant::now());
            while began.elapsed() < WARM_UP_TIME {
                warm += queued(&engine, &stage, C::BACKLOG / 6).await?.calls;
            }
            let done = queued(&engine, &stage, C::BACKLOG).await?;
            (done.per_second(), warm + done.calls)
        }
        Workload::Chain => {
            let engine = engine.clone();
            let one = move || {
                let engine = engine.clone();
                async move { engine.run(new_id(), 1_000).await }
            };
            let warm = drive(1, WARM_UP, one.clone()).await?;
            (drive(1, Until::Calls(1), one).await?.took.as_secs_f64() * 1e6 / 1e3, warm.calls + 1)
        }
        Workload::Wake => {
            wake(&*engine, 10).await?;
            let latency = wake(&*engine, 60).await?;
            idle = Some(idle_load(&stage).await?);
            (latency, 70)
        }
    };
    let mut latency = None;
    if conditions.has_latency
        && let Some(full_rate) = workload.rate(figure)
    {
        let engine = engine.clone();
        let half = offer(full_rate / 2.0, time, move || one(engine.clone(), workload)).await?;
        runs += half.calls;
        // In `queued`, runs complete after their latency is taken.
        worked_off::<C>(&stage, runs, 0, Instant::now()).await?;
        latency = Some(half);
    }
    engine.stop().await?;

    let steps = runs * if workload == Workload::Chain { 1_000 } else { 3 };
    stage.expect(C::COMPLETED, runs).await?;
    stage.expect(C::STEPS, steps).await?;
    if workload.deposits().is_some() {
        stage.expect("SELECT sum(cents) FROM public.accounts", steps).await?;
    } else {
        ensure!(bodies() - bodies_before == steps, "some steps did not run exactly once");
    }
    Ok(Some(Measured { figure, idle, latency }))
}

/// One workflow of the workload, and the time at which its latency ends.
async fn one<C: Contender>(engine: Arc<C>, workload: Workload) -> Result<Instant> {
    if workload == Workload::Queued {
        let (ticket, last_body) = new_ticket();
        engine.enqueue_watched(new_id(), ticket).await?;
        return Ok(last_body.await?);
    }
    match workload.deposits() {
        Some(how) => engine.deposit(new_id(), how).await?,
        None => engine.run(new_id(), 3).await?,
    }
    Ok(Instant::now())
}

pub async fn direct<C: Contender>(engine: &Arc<C>, until: Until) -> Result<Done> {
    call(engine, until, |engine| async move { engine.run(new_id(), 3).await }).await
}

pub async fn tx<C: Contender>(engine: &Arc<C>, until: Until) -> Result<Done> {
    deposit(engine, Deposits::ORDINARY, until).await
}

async fn deposit<C: Contender>(engine: &Arc<C>, how: Deposits, until: Until) -> Result<Done> {
    call(engine, until, move |engine| async move { engine.deposit(new_id(), how).await }).await
}

async fn call<C: Contender, F>(
    engine: &Arc<C>,
    until: Until,
    call: impl Fn(Arc<C>) -> F + Copy + Send + 'static,
) -> Result<Done>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let engine = engine.clone();
    drive(TASKS, until, move || call(engine.clone())).await
}

/// From the first enqueue until the database has the last completion.
pub async fn queued<C: Contender>(engine: &Arc<C>, stage: &Stage, runs: u64) -> Result<Done> {
    let (completed, last_body) = (stage.number(C::COMPLETED).await? + runs, bodies() + 3 * runs);
    let began = Instant::now();
    call(engine, Until::Calls(runs), |engine| async move { engine.enqueue(new_id()).await }).await?;
    Ok(Done { calls: runs, took: worked_off::<C>(stage, completed, last_body, began).await? })
}

/// How long after `began` this many runs have completed. It spares the database until this many bodies have run.
async fn worked_off<C: Contender>(stage: &Stage, completed: u64, last_body: u64, began: Instant) -> Result<Duration> {
    let mut took = began.elapsed();
    while bodies() < last_body || stage.number(C::COMPLETED).await? < completed {
        ensure!(took < PATIENCE, "the queue was not worked off");
        sleep(Duration::from_millis(1)).await;
        took = began.elapsed();
    }
    Ok(took)
}

/// Long enough for a worker to fall idle.
pub fn idle_pause() -> Duration {
    Duration::from_millis(fastrand::u64(150..250))
}

/// The median, in milliseconds.
pub async fn wake(engine: &impl Contender, samples: usize) -> Result<f64> {
    let mut latencies = Vec::new();
    for _ in 0..samples {
        let (body, began) = (next_body(), Instant::now());
        engine.enqueue(new_id()).await?;
        latencies.push((body.await? - began).as_secs_f64() * 1e3);
        sleep(idle_pause()).await;
    }
    Ok(median(latencies))
}

async fn idle_load(stage: &Stage) -> Result<f64> {
    let processes = [stage.backends().await?, vec![std::process::id().cast_signed()]].concat();
    let (before, began) = (machine::cpu_time(&processes), Instant::now());
    sleep(Duration::from_secs(3)).await;
    Ok(100.0 * machine::cpu_time(&processes).saturating_sub(before).div_duration_f64(began.elapsed()))
}
