//! Money moves while workers, connections and Postgres fail. `DURABLE_TEST_SEED` picks the transfers and the faults,
//! though not how they interleave.
//!
//! On the server that `DATABASE_URL` names, the crash is the shell command in `DURABLE_TEST_CRASH`, or else left out.

mod faults;
pub mod load;
mod moves;
mod standby;

use std::time::Duration;

use durable::dev::Cluster;
use fastrand::Rng;
use faults::{FAULTS, Fleet, Server};
use futures_util::{StreamExt, stream};
use load::Bank;
use support::bank::{self, LEASE, Mischief};
use support::{World, dividends, seed};
use tokio::time::{Instant, sleep, sleep_until};

use crate::mending::operator::Family;

/// The mean time between faults.
const CALM: Duration = Duration::from_millis(500);
/// About how long a fault takes, with the calm after it. The load is spread over as much time as the faults need.
const TIME_PER_FAULT: Duration = Duration::from_millis(1400);

async fn open() -> (Server, Bank) {
    if std::env::var_os("DATABASE_URL").is_some_and(|url| !url.is_empty()) {
        return (Server::Given, Bank::open(World::new().await).await);
    }
    let cluster = Cluster::start().await.unwrap();
    let world = World::on(cluster.database().await.unwrap()).await;
    (Server::Own(cluster.into()), Bank::open(world).await)
}

async fn chaos(transfers: usize, bursts: usize, rounds: usize) {
    let (mut random, began) = (Rng::with_seed(seed()), Instant::now());
    let (server, bank) = open().await;
    let mut fleet = Fleet::new(server, &bank, 4).await;
    let (mut load, mut operator, time) =
        (random.fork(), random.fork(), TIME_PER_FAULT * (rounds * FAULTS.len()) as u32);
    let mut mover = random.fork();
    // One program that an operator meddles with for every ten transfers.
    let programs = transfers / 10;
    let families = stream::iter(0..programs).map(|n| {
        let (bank, rng) = (&bank, operator.fork());
        async move {
            sleep_until(began + time.mul_f64(n as f64 / programs as f64)).await;
            Family::operate(&bank.world, &bank.client, format!("p{n}"), rng).await.actions.len()
        }
    });
    let troubled = async {
        let faults = async {
            for _ in 0..rounds {
                let mut round = FAULTS;
                random.shuffle(&mut round);
                for fault in round {
                    fleet.inflict(fault, &mut random).await;
                    sleep(CALM.mul_f64(2.0 * random.f64())).await;
                }
            }
        };
        let moves = async {
            if support::citus::is_citus().await {
                println!("{:?}", moves::move_shards(&bank.world, || began.elapsed() > time, &mut mover).await);
            }
        };
        tokio::join!(faults, moves, bank.load(transfers, time, &mut load), bank.pay_dividends(bursts, time));
        fleet.until_quiet().await;
    };
    let operated = async {
        let ((), actions) = tokio::join!(troubled, families.buffer_unordered(16).collect::<Vec<usize>>());
        actions.into_iter().sum::<usize>()
    };
    let (actions, resumed) = bank.with_operator(operated).await;
    fleet.until_quiet().await;

    let world = &bank.world;
    // Each crash resets the counts by which Postgres decides to analyze a table.
    world.sql("ANALYZE").await;
    assert_eq!(bank::breaches(world).await, [""; 0]);
    assert_eq!(dividends::breaches(world).await, [""; 0]);
    assert_eq!(world.count("durable.workflows WHERE finished_at IS NULL").await, 0);
    let answered = world.count("transfers WHERE answer IS NOT NULL").await;
    assert!(answered > 0 && answered == world.count("durable.tags WHERE key = 'approved'").await);
    let repeats = world.count("(SELECT FROM executions GROUP BY run, step HAVING count(DISTINCT pass) > 1) r").await;
    let (accepted, faults) = (world.count("transfers").await, rounds * FAULTS.len());
    let (cuts, runs) = (fleet.replies_lost(), world.count("durable.workflows").await);
    let batched = world.count("dividends WHERE batch > 1").await;
    let ends = "durable.checkpoints c JOIN durable.results r USING (workflow_id, run_id)";
    let shared = world.count(&format!("{ends} WHERE key = 'receipt' AND c.xmin = r.xmin")).await;
    let interrupted = world.count("durable.interventions WHERE action = 'interrupt'").await;
    println!(
        "{runs} runs, of which {accepted} were transfers, and {faults} faults in {:.0?}: {repeats} steps ran again, {cuts} commits went \
         unanswered, {resumed} stalls were resumed, {interrupted} interruptions were made, {batched} payments were batched, {shared} runs finished in the commit of their \
         last checkpoint, and {programs} programs had {actions} actions by operators",
        began.elapsed()
    );
    assert!(accepted >= transfers as i64 && repeats > 0 && cuts > 0 && resumed > 0, "the faults missed");
    assert!(batched > 0 && shared > 0, "the bursts missed");
    // Another fault may end a hang first, which in a few rounds can happen each time.
    assert!(interrupted > 0 || rounds < 10, "the interruptions missed");

    world.sql("INSERT INTO dividends SELECT * FROM dividends LIMIT 1; INSERT INTO receipts (run, pass) SELECT run, pass + 1 FROM receipts").await;
    assert_eq!(dividends::breaches(world).await.len(), 2, "a check of the dividends cannot fail");
}

#[tokio::test]
async fn each_broken_promise_is_found() {
    const ENTRY: &str = "INSERT INTO ledger (run, account, cents, pass, screening, at) VALUES";
    const EXECUTION: &str = "INSERT INTO executions (id, run, step, pass, at) VALUES";
    let world = World::plain().await;
    for (promise, breach) in [
        (
            "money is conserved",
            format!("UPDATE accounts SET cents = cents + 1 WHERE id = 0; {ENTRY} ('r', 0, 1, 1, NULL, now())"),
        ),
        ("balances agree", format!("{ENTRY} ('r', 0, 1, 1, NULL, now())")),
        ("every accepted transfer", "INSERT INTO transfers VALUES ('t', true)".to_owned()),
        (
            "a request's answer",
            "INSERT INTO transfers VALUES ('t', true, NULL, 1);
             INSERT INTO ledger (transfer, leg, screening) SELECT 't', unnest('{close, credit, debit}'::text[]), 2"
                .to_owned(),
        ),
        ("a start that was rolled back", format!("{EXECUTION} (1, 'ghost1', 'screen', 1, now())")),
        (
            "no plain step",
            format!(
                "{EXECUTION} (1, 'r', 'screen', 1, now()), (2, 'r', 'screen', 2, now()); {ENTRY} ('r', 0, 0, 2, 1, now())"
            ),
        ),
        (
            "a superseded worker",
            format!("{EXECUTION} (1, 'r', 'debit', 2, 'epoch'); {ENTRY} ('r', 0, 0, 1, NULL, now())"),
        ),
    ] {
        world
            .sql(&format!("DROP TABLE IF EXISTS accounts, transfers, ledger, executions; {}; {breach}", bank::TABLES))
            .await;
        let found = bank::breaches(&world).await;
        assert!(matches!(&found[..], [only] if only.starts_with(promise)), "{promise}: {found:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn short_run() {
    chaos(400, 12, 2).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes half an hour in a release build"]
async fn long_run() {
    chaos(20_000, 2_000, 1_000_usize.div_ceil(FAULTS.len())).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "is timed, so it needs a machine to itself"]
async fn takeover_is_within_the_lease_and_two_seconds() {
    let (server, bank) = open().await;
    let mut fleet = Fleet::new(server, &bank, 2).await;
    for (mischief, step, signal) in [
        (Mischief::LingerInStep, "screen", "KILL"),
        (Mischief::LingerInStep, "screen", "STOP"),
        (Mischief::LingerInTx, "debit", "KILL"),
        (Mischief::LingerInTx, "debit", "STOP"),
    ] {
        let mut slowest = Duration::ZERO;
        for _ in 0..5 {
            let (id, worker) = fleet.catch(mischief, step).await;
            fleet.signal(worker, signal);
            let began = Instant::now();
            let again = format!("executions WHERE run = '{id}' AND step = '{step}' HAVING count(*) > 1");
            bank.world.until_any(&format!("(SELECT FROM {again}) again")).await;
            slowest = slowest.max(began.elapsed());
            fleet.signal(worker, "CONT");
            fleet.until_quiet().await;
        }
        println!("SIG{signal} in {step}: taken over within {slowest:.2?}, on a lease of {LEASE:?}");
        assert!(slowest < LEASE + Duration::from_secs(2));
    }
}
