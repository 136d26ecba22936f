//! Short runs that come in bursts, so that their steps are batched and their last checkpoints share commits with their results.

use std::time::Duration;

use durable::{Attempt, Ctx, Failure, Secret, Signal, Topic, step, tx_step, workflow};
use sqlx::PgConnection;

use crate::bank::new_pass;
use crate::{Outside, World};

pub const KEY: [u8; 32] = [7; 32];
const PAID: Topic<i32> = Topic::new("paid");
const REMINDER: Signal<uuid::Uuid> = Signal::new("reminder");

/// `batch` is how many calls the payment shared its transaction with, its own included.
pub const TABLES: &str = "
    CREATE TABLE owed (run text COLLATE \"C\" PRIMARY KEY, instalments int);
    CREATE TABLE dividends (run text COLLATE \"C\", instalment int, batch int);
    CREATE TABLE receipts (id bigserial, run text COLLATE \"C\", pass bigint)";

/// The promises that were broken, each with a few examples.
pub async fn breaches(world: &World) -> Vec<String> {
    // On Citus, the engine's tables cannot be joined to the application's.
    let results = "
        DROP TABLE IF EXISTS ends;
        CREATE TABLE ends AS SELECT id AS run, w.output::text AS result, s.output::text AS checkpoint FROM durable.workflows w
        JOIN durable.steps s ON s.workflow_id = id AND key = 'receipt' WHERE name = 'dividend';
        ANALYZE ends";
    world.sql(results).await;
    let checks = [
        (
            "each instalment is paid once",
            "SELECT run FROM owed FULL JOIN dividends USING (run) GROUP BY run, instalments
             HAVING array_agg(instalment ORDER BY instalment) IS DISTINCT FROM ARRAY(SELECT generate_series(1, instalments))",
        ),
        (
            "a run ends with its last checkpoint, and the step runs in no later pass",
            "SELECT owed.run FROM owed LEFT JOIN ends USING (run) LEFT JOIN receipts kept ON kept.id::text = result
             LEFT JOIN receipts later ON later.run = owed.run AND later.pass > kept.pass
             WHERE kept.run IS DISTINCT FROM owed.run OR result <> checkpoint OR later.id IS NOT NULL",
        ),
    ];
    crate::bank::failed(world, &checks).await
}

#[tx_step(batch = 64)]
async fn pay(tx: &mut PgConnection, #[attempt] attempts: &[Attempt], instalments: &[i32]) -> sqlx::Result<Vec<()>> {
    let runs: Vec<&str> = attempts.iter().map(Attempt::workflow_id).collect();
    let insert =
        sqlx::query("INSERT INTO dividends SELECT *, cardinality($2) FROM unnest($1::text[], $2::int[]) AS paid");
    insert.bind(runs).bind(instalments).execute(tx).await.map(|_| vec![(); instalments.len()])
}

#[step(batch = 64)]
async fn look_up_address(runs: &[String]) -> Result<Vec<Secret<String>>, Failure> {
    Ok(runs.iter().cloned().map(Secret::new).collect())
}

/// It lasts through an outage.
#[step]
async fn receipt(#[state] outside: &Outside, to: &Secret<String>, #[unchecked] pass: i64) -> Result<i64, Failure> {
    loop {
        let insert = sqlx::query_scalar("INSERT INTO receipts (run, pass) VALUES ($1, $2) RETURNING id");
        match insert.bind(to.expose()).bind(pass).fetch_one(&outside.0).await {
            Ok(id) => return Ok(id),
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

/// Pays this many instalments, and returns the id of the receipt.
#[workflow]
pub async fn dividend(cx: &mut Ctx<'_>, instalments: i32) -> Result<i64, Failure> {
    let (me, pass) = (cx.workflow_id().to_owned(), new_pass());
    pay(cx, instalments).await?;
    if instalments > 1 && cx.patched("instalments").await {
        cx.publish(PAID, instalments).await;
        let sent = cx.uuid().await;
        cx.signal(&*me, REMINDER, sent).await?;
        cx.sleep("between", Duration::from_millis(20)).await?;
        assert_eq!(cx.receive(REMINDER).await?, sent);
        return dividend::continue_as_new(cx, instalments - 1).await;
    }
    let address = look_up_address(cx, me).await?;
    receipt(cx, &address, pass).await
}
