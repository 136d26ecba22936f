//! Stand-ins for children, and many kits at once.

use std::time::Duration;

use durable::testing::Kit;
use durable::{Ctx, Engine, Failure, workflow};
use serde_json::json;
use sqlx::Connection;
use support::script::transact;
use support::{Outside, World, failure};

use super::output;
use crate::assert_has;

#[workflow(declare)]
async fn remote(cx: &mut Ctx<'_>, user: u32) -> Result<u128, Failure>;

#[workflow]
async fn local(_cx: &mut Ctx<'_>) -> Result<u128, Failure> {
    Ok(1)
}

#[workflow]
async fn parent(cx: &mut Ctx<'_>) -> Result<[u128; 3], Failure> {
    transact(cx, "tx").await?;
    let later = remote::child(cx, 1).queue("elsewhere").start().await?;
    Ok([remote::child(cx, 2).await?, later.result(cx).await?, local::child(cx).await?])
}

#[tokio::test]
async fn the_kit_stands_in_for_a_child_that_is_registered_or_not() {
    let world = World::plain().await;
    let kit = Kit::launch(world.engine().register::<parent>().register::<local>().queues(["default"])).await.unwrap();
    kit.child::<remote>().returns(u128::MAX);
    assert_eq!(output(parent::start(kit.engine(), "r").context(7)).await, [u128::MAX, u128::MAX, 1]);
    assert_eq!(kit.child::<remote>().inputs(), [json!({"user": 1}), json!({"user": 2})]);
    kit.child::<local>().fails("no capacity");
    assert_has!(failure(&parent::start(kit.engine(), "fails").await.unwrap()).await, "no capacity");
    kit.child::<local>().restore();

    let scenario = async |id: &str| {
        assert_eq!(parent::start(kit.engine(), id).await?.result().await?[2], 1);
        assert_eq!(kit.child::<remote>().inputs().len(), 2);
        Ok(())
    };
    kit.crash_everywhere(scenario).await.unwrap();
}

/// `#[sqlx::test]` needs `DATABASE_URL`, so those tests run in a process of their own. They get a server with Postgres's default limit
/// of 100 connections.
#[tokio::test]
async fn sixteen_kits_work_at_once_under_sqlx_test() {
    let server = durable::dev::Cluster::start().await.unwrap();
    let mut owner = sqlx::PgConnection::connect(server.url()).await.unwrap();
    sqlx::query("ALTER SYSTEM SET max_connections = 100").execute(&mut owner).await.unwrap();
    server.crash(Duration::ZERO).await.unwrap();
    let mut test = tokio::process::Command::new(std::env::current_exe().unwrap());
    test.args(["--ignored", "--test-threads", "16", "adoption::kit::under_sqlx::"]).env("DATABASE_URL", server.url());
    let ran = test.output().await.unwrap();
    assert_has!(String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat()), "16 passed");
}

mod under_sqlx {
    use std::sync::LazyLock;

    use tokio::sync::Barrier;

    use super::*;

    static ALL: LazyLock<Barrier> = LazyLock::new(|| Barrier::new(16));

    #[workflow]
    async fn daily(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        for _ in 0..3 {
            #[durable::tx_step(tx)]
            let _one: i32 = sqlx::query_scalar("SELECT 1").fetch_one(&mut **tx).await?;
            cx.sleep("day", Duration::from_secs(86_400)).await?;
        }
        Ok(())
    }

    async fn with_all_the_others(pool: sqlx::PgPool) -> anyhow::Result<()> {
        let kit = Kit::launch(Engine::builder(pool.clone()).register::<daily>().state(Outside(pool.clone()))).await?;
        support::soon(ALL.wait()).await;
        let runs = kit.engine().start_all((0..4).map(|n| daily::start(kit.engine(), n.to_string()))).await?;
        kit.advance(Duration::from_secs(3 * 86_400)).await?;
        for run in runs {
            run.result().await?;
        }
        sqlx::query("SELECT 1").execute(&pool).await?;
        support::soon(ALL.wait()).await;
        Ok(())
    }

    macro_rules! tests {
        ($($name:ident)+) => {$(
            #[sqlx::test(migrations = false)]
            #[ignore = "is run by `sixteen_kits_work_at_once_under_sqlx_test`"]
            async fn $name(pool: sqlx::PgPool) -> anyhow::Result<()> {
                with_all_the_others(pool).await
            }
        )+};
    }
    tests!(a b c d e f g h i j k l m n o p);
}
