//! Random programs under a random operator, on workers that come and go. Set `DURABLE_TEST_SEED` for others.

use std::time::Duration;

use fastrand::Rng;
use futures_util::{StreamExt, stream};
use support::payroll::{Node, TABLES, payroll};
use support::{World, eventually, seed};

use super::operator::Family;

const PROGRAMS: usize = 80;

/// Runs one engine after another. Each lasts until something more is recorded, so the runs do get on.
async fn keep_crashing(world: &World, mut rng: Rng) {
    loop {
        let goal = world.count("payments").await + rng.i64(20..100);
        let engine = world.engine().register::<payroll>().waiting_in_memory(if rng.bool() { 0 } else { 100 });
        let engine = engine.poll_interval(Duration::from_millis(20)).launch().await.unwrap();
        while world.count("payments").await < goal {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        engine.shutdown().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_random_operator_repeats_only_what_was_chosen_and_strands_nothing() {
    let mut rng = Rng::with_seed(seed());
    let world = World::plain().await;
    world.sql(TABLES).await;
    let (client, crashes) = (world.client().await, rng.fork());
    let families = stream::iter(0..PROGRAMS).map(|n| Family::operate(&world, &client, format!("p{n}"), rng.fork()));
    let families: Vec<Family<'_>> = tokio::select! {
        families = families.buffer_unordered(16).collect() => families,
        () = keep_crashing(&world, crashes) => unreachable!(),
    };
    for name in ["pause", "cancel", "retry", "fork", "supply"] {
        let times = families.iter().flat_map(|it| &it.actions).filter(|action| action.name() == name).count();
        println!("{name}: {times} times");
        assert!(times > 0, "there was no {name}");
    }
    for rows in ["payments WHERE is_refund", "durable.workflows WHERE error->>'kind' = 'terminated'"] {
        assert!(world.count(rows).await > 0, "there are no {rows}");
    }
    let _worker = world.worker::<payroll>().await;
    eventually(async || world.count("durable.workflows WHERE finished_at IS NULL").await == 0).await;
}

#[tokio::test]
async fn each_breach_of_the_rule_is_found() {
    let world = World::plain().await;
    world.sql(TABLES).await;
    let client = world.client().await;
    let (family, keys) = (Family::new(&world, &client, "f".to_owned(), 1), Node::of(1).payments(""));
    let right: Vec<String> = keys.iter().map(|key| format!("('f', '{key}', false, 'a')")).collect();
    for (more, breach) in [
        (&[(false, "a")][..], None),
        (&[(false, "b")], Some("is repeated")),
        (&[(true, "b")], Some("is not made")),
        (&[(true, "b"), (true, "c")], Some("is refunded twice")),
    ] {
        let more = more.iter().map(|(is_refund, key)| format!("('f', '{}', {is_refund}, '{key}')", keys[0]));
        let rows: Vec<String> = right.iter().cloned().chain(more).collect();
        world.sql(&format!("TRUNCATE payments; INSERT INTO payments VALUES {}", rows.join(", "))).await;
        let found = family.breaches().await;
        assert_eq!(found.len(), breach.iter().count(), "{found:?}");
        assert!(found.iter().zip(breach).all(|(found, breach)| found.contains(breach)), "{found:?}");
    }
}
