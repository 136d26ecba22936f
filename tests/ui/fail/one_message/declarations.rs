use durable::{Ctx, Failure, workflow};

mod api {
    #[durable::workflow(declare)]
    pub async fn transfer(cx: &mut durable::Ctx<'_>, from: String, to: String) -> Result<u32, durable::Failure>;
}

#[workflow(implements = api::transfer)]
async fn swapped(_cx: &mut Ctx<'_>, _to: String, _from: String) -> Result<u32, Failure> {
    Ok(0)
}

#[workflow(implements = api::transfer)]
async fn retyped(_cx: &mut Ctx<'_>, _from: String, _to: u64) -> Result<u32, Failure> {
    Ok(0)
}

#[workflow(implements = api::transfer)]
async fn other_result(_cx: &mut Ctx<'_>, _from: String, _to: String) -> Result<String, Failure> {
    Ok(String::new())
}

#[workflow(implements = api::transfer, name = "other")]
async fn renamed(_cx: &mut Ctx<'_>, #[input(default)] _from: String, _to: String) -> Result<u32, Failure> {
    Ok(0)
}

#[workflow(declare, strict)]
async fn with_a_body(_cx: &mut Ctx<'_>) -> Result<(), Failure> {
    Ok(())
}

fn main() {}
