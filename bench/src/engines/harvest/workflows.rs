//! Harvest's workflows. A local activity is its fastest durable step, but cannot have a transaction.

use autumn_harvest::diesel::{sql_query, sql_types::Integer};
use autumn_harvest::diesel_async::RunQueryDsl;
use autumn_harvest::prelude::*;

use crate::engines::{DEPOSIT, any_account, last_body, step_body};

#[activity(local = true)]
async fn nothing(_ctx: &ActivityContext, _input: ()) -> Result<(), String> {
    step_body();
    Ok(())
}

#[workflow]
async fn plain(ctx: &WorkflowContext, steps: u32) -> HarvestResult<()> {
    for _ in 0..steps {
        ctx.execute_local_activity::<_, ()>(&nothing_info(), ()).await?;
    }
    Ok(())
}

#[activity(local = true)]
async fn last(_ctx: &ActivityContext, ticket: u32) -> Result<(), String> {
    last_body(ticket);
    Ok(())
}

#[workflow]
async fn watched(ctx: &WorkflowContext, ticket: u32) -> HarvestResult<()> {
    for _ in 0..2 {
        ctx.execute_local_activity::<_, ()>(&nothing_info(), ()).await?;
    }
    ctx.execute_local_activity(&last_info(), ticket).await
}

#[activity]
async fn deposit(ctx: &ActivityContext, accounts: i32) -> Result<(), String> {
    let update = sql_query(DEPOSIT).bind::<Integer, _>(any_account(accounts));
    ctx.run_transactional(|tx| Box::pin(async { update.execute(tx).await.map(drop).map_err(|it| it.to_string()) }))
        .await
}

#[workflow]
async fn deposits(ctx: &WorkflowContext, accounts: i32) -> HarvestResult<()> {
    for _ in 0..3 {
        ctx.execute_activity::<_, ()>(&deposit_info(), accounts).await?;
    }
    Ok(())
}

pub fn workflows() -> Vec<WorkflowInfo> {
    workflows![plain, watched, deposits]
}

pub fn activities() -> Vec<ActivityInfo> {
    activities![nothing, last, deposit]
}
