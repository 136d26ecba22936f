//! The application around the workers: it accepts transfers, rules on them, and resumes what it has made stall.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use durable::Engine;
use fastrand::Rng;
use futures_util::{StreamExt, stream};
use support::bank::{ACCOUNTS, Channel, Mischief, Order, RULING, TABLES, VERDICT, credit, transfer};
use support::dividends::{self, dividend};
use support::payroll;
use support::{World, illegal_runs, soon};
use tokio::time::{Instant, sleep, sleep_until};

/// How many dividends are started at once.
const BURST: usize = 32;

pub struct Bank {
    pub world: World,
    pub client: Engine,
    orders: AtomicUsize,
}

/// Everything that the application does is safe to repeat, so it does that through any fault.
pub async fn persist<T, F: Future<Output = anyhow::Result<T>>>(work: impl Fn() -> F) -> T {
    let began = Instant::now();
    loop {
        match soon(work()).await {
            Ok(done) => return done,
            Err(error) if began.elapsed() > Duration::from_secs(60) => panic!("{error:#}"),
            Err(_) => sleep(Duration::from_millis(50)).await,
        }
    }
}

impl Bank {
    pub async fn open(world: World) -> Self {
        world.sql(TABLES).await;
        world.sql(payroll::TABLES).await;
        world.sql(dividends::TABLES).await;
        // Some tx steps then commit on one node, and some on two. `transfers` stays on the coordinator.
        if world.count("pg_extension WHERE extname = 'citus'").await > 0 {
            world
                .sql("SELECT create_distributed_table('accounts', 'id'), create_distributed_table('ledger', 'run')")
                .await;
        }
        Self { client: world.client().await, world, orders: AtomicUsize::new(0) }
    }

    pub fn order(&self, mischief: Option<Mischief>, random: &mut Rng) -> Order {
        let id = format!("t{}", self.orders.fetch_add(1, Relaxed));
        Order { id, from: random.i32(0..ACCOUNTS), to: random.i32(0..ACCOUNTS), cents: random.i64(1..1000), mischief }
    }

    /// The verdict comes after `delay`, which makes it race with the run's wait for it.
    pub async fn submit(&self, order: &Order, is_approved: bool, delay: Duration) {
        let (pool, id, channel) = (&self.world.pool, &order.id, order.channel());
        persist(|| async {
            let (mut tx, verdict) = (pool.begin().await?, (channel == Channel::WithStart).then_some(is_approved));
            let accept = sqlx::query("INSERT INTO transfers VALUES ($1, $2) ON CONFLICT DO NOTHING");
            accept.bind(id).bind(verdict).execute(&mut *tx).await?;
            let start = transfer::start(&self.client, id, order.clone());
            verdict.into_iter().fold(start, |start, it| start.with_signal(VERDICT, it)).in_tx(&mut tx).await?;
            Ok(tx.commit().await?)
        })
        .await;
        sleep(delay).await;
        persist(|| self.rule(order, is_approved)).await;
    }

    async fn rule(&self, order: &Order, is_approved: bool) -> anyhow::Result<()> {
        let (pool, id, channel) = (&self.world.pool, &order.id, order.channel());
        let (run, mut token, mut answer) = (transfer::handle(&self.client, id), None::<String>, None);
        if channel == Channel::Request {
            answer = Some(run.request(RULING, is_approved).dedupe_key("ruling").await?);
        } else if channel == Channel::Callback {
            token = sqlx::query_scalar("SELECT token FROM transfers WHERE id = $1").bind(id).fetch_one(pool).await?;
            anyhow::ensure!(token.is_some(), "{id} has not handed out its token");
        }
        let mut tx = pool.begin().await?;
        let rule = sqlx::query("UPDATE transfers SET approved = $2, answer = $3 WHERE id = $1 AND approved IS NULL");
        if rule.bind(id).bind(is_approved).bind(answer).execute(&mut *tx).await?.rows_affected() > 0 {
            if let Some(token) = token {
                assert!(self.client.complete(&token, is_approved).in_tx(&mut tx).await?, "{id} was completed before");
            } else if channel == Channel::Signal {
                run.signal(VERDICT, is_approved).in_tx(&mut tx).await?;
            }
        }
        Ok(tx.commit().await?)
    }

    /// A start and a cancellation whose transaction does not commit.
    async fn think_again(&self, order: &Order) -> anyhow::Result<()> {
        let mut tx = self.world.pool.begin().await?;
        transfer::start(&self.client, format!("ghost of {}", order.id), order.clone()).in_tx(&mut tx).await?;
        transfer::handle(&self.client, &order.id).cancel().in_tx(&mut tx).await?;
        Ok(tx.rollback().await?)
    }

    /// Spreads the transfers over this much time.
    pub async fn load(&self, transfers: usize, time: Duration, random: &mut Rng) {
        let began = Instant::now();
        let plans = (0..transfers).map(|n| {
            let at = began + time.mul_f64(n as f64 / transfers as f64);
            (at, self.order(None, random), random.u8(0..10), Duration::from_millis(random.u64(0..200)))
        });
        let submit = |(at, order, dice, delay)| async move {
            sleep_until(at).await;
            self.submit(&order, dice > 1, delay).await;
            if dice == 9 {
                persist(|| self.think_again(&order)).await;
            }
        };
        stream::iter(plans).for_each_concurrent(64, submit).await;
    }

    /// Spreads the bursts of dividends over this much time. One run in eight continues as new.
    pub async fn pay_dividends(&self, bursts: usize, time: Duration) {
        let began = Instant::now();
        for burst in 0..bursts {
            sleep_until(began + time.mul_f64(burst as f64 / bursts as f64)).await;
            let (ids, instalments): (Vec<_>, Vec<_>) =
                (0..BURST).map(|n| (format!("d{burst}.{n}"), 1 + i32::from(n % 8 == 0))).unzip();
            persist(|| async {
                let mut tx = self.world.pool.begin().await?;
                let owe =
                    sqlx::query("INSERT INTO owed SELECT * FROM unnest($1::text[], $2::int[]) ON CONFLICT DO NOTHING");
                owe.bind(&ids).bind(&instalments).execute(&mut *tx).await?;
                let starts = ids.iter().zip(&instalments).map(|(id, n)| dividend::start(&self.client, id, *n));
                self.client.start_all(starts).in_tx(&mut tx).await?;
                Ok(tx.commit().await?)
            })
            .await;
        }
    }

    /// Meanwhile resumes the runs that mischief has stalled, and counts them. Any other stall fails the test,
    /// and so does a run that is in no legal state.
    pub async fn with_operator<T>(&self, work: impl Future<Output = T>) -> (T, usize) {
        let mut resumed = 0;
        let operate = async {
            loop {
                let sql = "SELECT id, name, stall_reason FROM durable.workflows WHERE status = 'stalled'";
                let stalls: Vec<(String, String, String)> =
                    persist(|| async { Ok(sqlx::query_as(sql).fetch_all(&self.world.pool).await?) }).await;
                for (id, name, reason) in stalls {
                    assert!(reason.contains("COMMIT or ROLLBACK") || reason.contains("worker died"), "{id}: {reason}");
                    let resume = || async {
                        match name.as_str() {
                            "credit" => Ok(credit::resume(&self.client, &id).await.map(drop)?),
                            "dividend" => Ok(dividend::resume(&self.client, &id).await.map(drop)?),
                            "payroll" => Ok(payroll::payroll::resume(&self.client, &id).await.map(drop)?),
                            _ => Ok(transfer::resume(&self.client, &id).await.map(drop)?),
                        }
                    };
                    persist(resume).await;
                    resumed += 1;
                }
                let look = || async { Ok(illegal_runs(&mut *self.world.pool.acquire().await?).await?) };
                let began = Instant::now();
                assert_eq!(persist(look).await, [""; 0], "these runs are in no legal state");
                // The check reads every run, so it is made less often as they pile up.
                sleep((5 * began.elapsed()).clamp(Duration::from_millis(500), Duration::from_secs(5))).await;
            }
        };
        let done = tokio::select! {
            done = work => done,
            () = operate => unreachable!(),
        };
        (done, resumed)
    }
}
