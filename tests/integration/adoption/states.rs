//! Methods and trait objects as states, and states that are missing.

use std::sync::Arc;

use durable::{Attempt, Builder, Ctx, Engine, Error, Failure, step, tx_step, workflow};
use support::{Outside, World, stall};

use super::output;
use crate::assert_has;
use crate::log::Log;

trait Rates: Send + Sync {
    fn rate(&self) -> u32;
}

struct Fixed(u32);

impl Rates for Fixed {
    fn rate(&self) -> u32 {
        self.0
    }
}

impl Fixed {
    #[step]
    async fn times(&self, factor: u32) -> Result<u32, Failure> {
        Ok(self.0 * factor)
    }

    #[tx_step(name = "note")]
    async fn write(&self, tx: &mut sqlx::PgConnection, #[attempt] attempt: &Attempt) -> sqlx::Result<()> {
        Outside::note_in(tx, attempt, &self.0.to_string()).await
    }
}

impl dyn Rates {
    #[step]
    async fn doubled(&self) -> Result<u32, Failure> {
        Ok(self.rate() * 2)
    }
}

struct Holder<T>(T);

impl<T: durable::RoundTrip + Clone + Send + Sync + 'static> Holder<T> {
    #[step]
    async fn held(&self) -> Result<T, Failure> {
        Ok(self.0.clone())
    }
}

#[step]
async fn quote(#[state] rates: &dyn Rates) -> Result<u32, Failure> {
    Ok(rates.rate())
}

#[tokio::test]
async fn a_method_gets_its_self_and_a_trait_object_is_found_behind_its_pointer() {
    #[workflow]
    async fn all(cx: &mut Ctx<'_>) -> Result<[u32; 5], Failure> {
        Fixed::write(cx).await?;
        #[step(#[state] rates: &dyn Rates)]
        let inline = rates.rate();
        Ok([
            Fixed::times(cx, 3).await?,
            quote(cx).await?,
            <dyn Rates>::doubled(cx).await?,
            inline,
            Holder::<u32>::held(cx).await?,
        ])
    }
    let world = World::new().await;
    let builder = || world.engine().register::<all>().state(Holder(9_u32));
    let shared = builder().state(Fixed(2)).state::<Arc<dyn Rates>>(Arc::new(Fixed(5)));
    let boxed = builder().state(Arc::new(Fixed(2))).state::<Box<dyn Rates>>(Box::new(Fixed(5)));
    for (id, builder) in [("shared", shared), ("boxed", boxed)] {
        let engine = builder.launch().await.unwrap();
        assert_eq!(output(all::start(&engine, id)).await, [6, 5, 10, 5, 9]);
        assert_eq!(world.keys(id).await, ["note", "inline", "times", "quote", "doubled", "held"]);
        assert_eq!(world.effects(id).await, ["2"]);
        engine.shutdown().await;
    }
    assert_eq!(Fixed(2).times_body(4).await.unwrap(), 8);
}

mod elsewhere {
    #[durable::step]
    pub async fn lookup(#[state] table: &Vec<u8>) -> Result<usize, durable::Failure> {
        Ok(table.len())
    }
}

#[tokio::test]
async fn a_launch_that_requires_states_names_those_that_are_missing() {
    #[workflow]
    async fn function(cx: &mut Ctx<'_>) -> Result<u32, Failure> {
        loop {
            if quote(cx).await? > 0 {
                return Ok(1);
            }
        }
    }
    #[workflow]
    async fn method(cx: &mut Ctx<'_>) -> Result<u32, Failure> {
        Fixed::times(cx, 2).await
    }
    #[workflow]
    async fn in_a_module(cx: &mut Ctx<'_>) -> Result<usize, Failure> {
        elsewhere::lookup(&mut cx.branch("b")).await
    }
    #[workflow]
    async fn inline(cx: &mut Ctx<'_>) -> Result<bool, Failure> {
        #[step(#[state] is_on: &bool)]
        let flag = *is_on;
        Ok(flag)
    }
    let world = World::new().await;
    let refusal = async |builder: Builder| match builder.require_states().launch().await {
        Err(error @ Error::Config { .. }) => error,
        other => panic!("{other:?}"),
    };
    assert_has!(
        refusal(world.engine().register::<function>()).await,
        "`quote`",
        "`function`",
        "state::<Arc<dyn ",
        "Rates"
    );
    assert_has!(refusal(world.engine().register::<method>()).await, "`times`", "`Fixed`");
    assert_has!(refusal(world.engine().register::<in_a_module>()).await, "`lookup`", "Vec<u8>");
    assert_has!(refusal(world.engine().register::<inline>()).await, "`flag`", "`bool`");
    assert_eq!(world.count("durable.workers").await, 0);
    let _has_it = world.engine().register::<inline>().state(true).require_states().launch().await.unwrap();
}

#[tokio::test]
async fn a_missing_state_is_logged_at_launch_and_stalls_only_the_runs_that_need_it() {
    async fn lookup(_: &mut Ctx<'_>) -> Result<usize, Failure> {
        Ok(0)
    }
    #[workflow]
    async fn sometimes(cx: &mut Ctx<'_>, way: u8) -> Result<u32, Failure> {
        lookup(cx).await?;
        #[step(#[state] engine: &Engine)]
        let _has_engine = format!("{engine:?}");
        if way == 1 {
            quote(cx).await?;
        }
        if way == 0 {
            return Ok(0);
        }
        Fixed::times(cx, 2).await
    }
    let (world, log) = (World::new().await, Log::capture());
    let engine = world.worker::<sometimes>().await;
    assert_has!(log.text(), "ERROR", "step `quote` of the workflow `sometimes`", "step `times`");
    assert!(!log.text().contains("_has_engine"));
    assert_eq!(output(sometimes::start(&engine, "never", 0)).await, 0);
    assert_has!(stall(&sometimes::start(&engine, "r", 2).await.unwrap()).await, "step \"times\"", "Fixed");
}
