//! A workflow that is declared in one place and implemented in another.

use durable::testing::Manifest;
use durable::{Ctx, Failure, Workflow, workflow};
use support::World;

use super::{GO, finished, output};
use crate::assert_has;

mod api {
    use durable::{Ctx, workflow};

    /// Counts down.
    #[workflow(declare, name = "countdown")]
    pub async fn count(
        cx: &mut Ctx<'_>,
        #[input(rename = "n")] from: u32,
        #[input(default)] said: String,
    ) -> anyhow::Result<String>;
}

#[workflow(implements = api::count, strict)]
async fn count(cx: &mut Ctx<'_>, from: u32, said: String) -> Result<String, Failure> {
    if from == 0 {
        return cx.receive(GO).await.map(|()| said);
    }
    count::continue_as_new(cx, from - 1, format!("{said}{from}")).await
}

#[tokio::test]
async fn a_declaration_starts_signals_and_awaits_the_runs_of_its_implementation() {
    #[workflow]
    async fn parent(cx: &mut Ctx<'_>) -> Result<String, Failure> {
        let child = api::count::child(cx, 1, "child ".to_owned()).start().await?;
        cx.signal(child.id(), GO, ()).await?;
        child.result(cx).await
    }
    let world = World::new().await;
    let (client, _worker) =
        (world.client().await, world.engine().register::<count>().register::<parent>().launch().await.unwrap());
    let run = api::count::start(&client, "r", 3, String::new()).await.unwrap();
    run.signal(GO, ()).await.unwrap();
    assert_eq!(finished(&run).await, "321");
    assert_eq!(finished(&count::start(&client, "r", 3, String::new()).await.unwrap()).await, "321");
    assert_eq!(output(parent::start(&client, "p")).await, "child 1");

    world.sql("SELECT durable.enqueue_workflow('countdown', '{\"n\": 2}', 'sql'), durable.signal_workflow('sql', 'go', NULL)").await;
    assert_eq!(finished(&api::count::handle(&client, "sql")).await, "21");
    assert_eq!(count::NAME, "countdown");
    assert_eq!(Manifest::new().workflow::<count>(), Manifest::new().workflow::<api::count>());
    assert_has!(world.engine().register::<api::count>().launch().await.unwrap_err(), "api::count", "`implements`");
}
