//! What becomes of the signals that a run has consumed, when it continues as new.

use std::time::Duration;

use durable::testing::Kit;
use durable::{Ctx, Failure, Retention, Signal, workflow};
use support::proxy::Proxy;
use support::{World, eventually, soon};

const NUMBER: Signal<u32> = Signal::new("number");
const DAY: Duration = Duration::from_hours(24);

/// Continues as new after each number, and ends at a zero.
#[workflow]
async fn sum(cx: &mut Ctx<'_>, total: u32) -> Result<u32, Failure> {
    match cx.receive(NUMBER).await? {
        0 => Ok(total),
        number => sum::continue_as_new(cx, total + number).await,
    }
}

#[workflow]
async fn tell(cx: &mut Ctx<'_>, number: u32) -> Result<bool, Failure> {
    cx.signal("r", NUMBER, number).await
}

async fn until_total(world: &World, total: u32) {
    world.until_any(&format!("durable.workflows WHERE input->>'total' = '{total}'")).await;
}

#[tokio::test]
async fn of_consumed_signals_only_the_keys_that_their_senders_chose_are_kept() {
    let world = World::plain().await;
    let kit = Kit::launch(world.engine().register::<sum>().register::<tell>()).await.unwrap();
    let run = sum::start(kit.engine(), "r", 0).await.unwrap();
    // A sender's own key can look like one that a client of the first release makes up.
    let key = "7f1d3c9e-52b4-4c0a-9a57-3f0c1b2d4e6f";
    world
        .sql(r#"SELECT durable.signal_workflow('r', 'number', '"no"', key) FROM (VALUES ('bad'), (NULL)) k (key)"#)
        .await;
    run.signal(NUMBER, 1).await.unwrap();
    run.signal(NUMBER, 2).dedupe_key(key).await.unwrap();
    assert!(soon(tell::start(kit.engine(), "sender", 4).await.unwrap().result()).await.unwrap());
    until_total(&world, 7).await;
    assert_eq!(world.count("durable.messages WHERE payload IS NOT NULL").await, 0);
    assert_eq!(world.texts("SELECT dedupe_key FROM durable.signals ORDER BY 1").await, [key, "bad"]);

    kit.advance(DAY).await.unwrap();
    assert_eq!((world.count("durable.messages").await, world.count("durable.deferred").await), (2, 0));
    run.signal(NUMBER, 2).dedupe_key(key).await.unwrap();
    run.signal(NUMBER, 0).await.unwrap();
    assert_eq!(soon(run.result()).await.unwrap(), 7);
}

#[tokio::test]
async fn a_kept_history_keeps_its_signals_until_it_is_purged() {
    #[workflow(keep_history)]
    async fn audited(cx: &mut Ctx<'_>, total: u32) -> Result<(), Failure> {
        let number = cx.receive(NUMBER).await?;
        audited::continue_as_new(cx, total + number).await
    }
    let world = World::plain().await;
    let kit = Kit::launch(world.engine().register::<audited>()).await.unwrap();
    let run = audited::start(kit.engine(), "r", 0).await.unwrap();
    for number in [1, 2] {
        world.sql(&format!("SELECT durable.signal_workflow('r', 'number', '-{number}')")).await;
        run.signal(NUMBER, number).await.unwrap();
        kit.advance(2 * DAY).await.unwrap();
    }
    let payloads = "SELECT coalesce(payload::text, 'none') FROM durable.signals ORDER BY sent_at";
    assert_eq!(world.texts(payloads).await, ["-1", "1", "-2", "2"]);
    kit.engine().purge(&Retention::new().completed(3 * DAY)).await.unwrap();
    eventually(async || world.texts(payloads).await == ["-2", "2"]).await;
}

#[tokio::test]
async fn a_send_whose_reply_is_lost_is_not_repeated_after_the_receiver_has_continued() {
    let world = World::new().await;
    let (receiver, link) = (world.worker::<sum>().await, Proxy::to(world.url()).await);
    let client = world.engine_on(link.pool()).launch().await.unwrap();
    let run = sum::start(&receiver, "r", 0).await.unwrap();
    link.lose_reply_to("number");
    let sending = tokio::spawn(sum::handle(&client, "r").signal(NUMBER, 1).into_future());
    // The test cannot hold the repeat back for longer than the client keeps trying, so it sends one of its own too.
    until_total(&world, 1).await;
    soon(sending).await.unwrap().unwrap();
    let key = world.texts("SELECT dedupe_key FROM durable.messages").await.remove(0);
    assert_eq!(world.texts(&format!("SELECT durable.send('r', 'sum', 'number', '1', '{key}')")).await, ["duplicate"]);
    run.signal(NUMBER, 0).await.unwrap();
    assert_eq!((soon(run.result()).await.unwrap(), link.replies_lost()), (1, 1));
}

#[tokio::test]
async fn a_workflow_that_crashes_as_it_sends_does_not_send_again_however_late_it_goes_on() {
    // Under a strict isolation the commit is a request of its own, which the held reply would keep from being sent.
    let world = World::plain().await;
    let client = world.client().await;
    world.go_to("00:00").await;
    let (_receiver, link) = (world.lasting_worker::<sum>().await, Proxy::to(world.url()).await);
    let first = world.engine_on(link.pool()).register::<tell>().launch().await.unwrap();
    let run = sum::start(&client, "r", 0).await.unwrap();
    let _trap = link.hold_reply_to("@signal:number");
    let sender = tell::start(&client, "sender", 1).await.unwrap();
    until_total(&world, 1).await;
    first.shutdown().await;
    world.go_to("12:00").await;
    eventually(async || world.count("durable.messages").await == 0).await;

    let _second = world.worker::<tell>().await;
    assert!(soon(sender.result()).await.unwrap());
    run.signal(NUMBER, 0).await.unwrap();
    assert_eq!(soon(run.result()).await.unwrap(), 1);
}

#[tokio::test]
async fn a_signal_that_a_worker_of_the_first_release_sent_and_did_not_record_is_not_sent_again() {
    let world = World::new().await;
    let client = world.client().await;
    let (run, sender) = (sum::start(&client, "r", 0).await.unwrap(), tell::start(&client, "sender", 1).await.unwrap());
    let run_id = world.all::<uuid::Uuid>("SELECT run_id FROM durable.runs WHERE id = 'sender'").await[0];
    run.signal(NUMBER, 1).dedupe_key(uuid::Uuid::new_v5(&run_id, b"@signal:number")).await.unwrap();
    let _receiver = world.worker::<sum>().await;
    until_total(&world, 1).await;

    let _sender = world.worker::<tell>().await;
    assert!(soon(sender.result()).await.unwrap());
    run.signal(NUMBER, 0).await.unwrap();
    assert_eq!(soon(run.result()).await.unwrap(), 1);
}
