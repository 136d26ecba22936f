//! Where a wake's time goes: the least that two commits and a notification take, and then the engines.

use std::time::{Duration, Instant};

use anyhow::Result;
use sqlx::postgres::PgListener;
use sqlx::{Connection, PgConnection};
use tokio::time::sleep;

use crate::compare::{idle_pause, wake};
use crate::engines::{Contender, Durable, Durare};
use crate::load::median;
use crate::stage::Stage;

const SAMPLES: usize = 40;

/// The milliseconds until a row has been inserted, announced, and claimed, in a table with no index but its key.
async fn by_hand() -> Result<[f64; 3]> {
    let stage = Stage::new().await?;
    stage.sql("CREATE TABLE jobs (id bigint PRIMARY KEY, is_claimed boolean)").await?;
    let (mut client, mut worker) =
        (PgConnection::connect(stage.url()).await?, PgConnection::connect(stage.url()).await?);
    let mut listener = PgListener::connect(stage.url()).await?;
    listener.listen("jobs").await?;
    let mut times: [Vec<f64>; 3] = Default::default();
    for id in 0..SAMPLES as i64 {
        let began = Instant::now();
        let mut reach = |part: usize| times[part].push(began.elapsed().div_duration_f64(Duration::from_millis(1)));
        sqlx::query("INSERT INTO jobs VALUES ($1)").bind(id).execute(&mut client).await?;
        reach(0);
        let heard = async { listener.recv().await.inspect(|_| reach(1)) };
        tokio::try_join!(sqlx::query("SELECT pg_notify('jobs', '')").execute(&mut client), heard)?;
        sqlx::query("UPDATE jobs SET is_claimed = true WHERE id = $1").bind(id).execute(&mut worker).await?;
        reach(2);
        sleep(idle_pause()).await;
    }
    stage.expect("SELECT count(*) FROM jobs WHERE is_claimed", SAMPLES as u64).await?;
    Ok(times.map(median))
}

pub async fn whole<C: Contender>() -> Result<f64> {
    let stage = Stage::new().await?;
    let engine = C::launch(stage.url(), true).await?;
    wake(&engine, 10).await?;
    let latency = wake(&engine, SAMPLES).await?;
    engine.stop().await?;
    stage.expect(C::COMPLETED, 10 + SAMPLES as u64).await?;
    Ok(latency)
}

pub async fn all() -> Result<()> {
    let names = ["an INSERT", "and a NOTIFY", "and an UPDATE", "durable", "durare"];
    let mut figures = names.map(|_| Vec::new());
    for _ in 0..3 {
        let round = by_hand().await?.into_iter().chain([whole::<Durable>().await?, whole::<Durare>().await?]);
        figures.iter_mut().zip(round).for_each(|(figures, figure)| figures.push(figure));
    }
    names.iter().zip(figures).for_each(|(name, figures)| println!("{name}: {:.2} ms", median(figures)));
    Ok(())
}
