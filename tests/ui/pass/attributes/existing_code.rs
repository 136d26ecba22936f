//! Code that looks like a mistake, and is none.

use durable::{Ctx, Failure, step, workflow};

type Outcome = Result<u8, Failure>;
type Fallible<T> = Result<T, &'static str>;

#[step]
async fn aliased() -> Outcome {
    Ok(1)
}

#[step]
async fn generic_alias<T: durable::RoundTrip>(value: T) -> Fallible<T> {
    Ok(value)
}

/// It does not keep the context borrowed.
fn on_a_branch<'run>(cx: &mut Ctx<'run>, key: &str) -> impl Future<Output = Outcome> + use<'run> {
    let mut branch = cx.branch(key);
    async move { aliased(&mut branch).await }
}

async fn id_length(cx: &Ctx<'_>) -> usize {
    cx.workflow_id().len()
}

#[workflow]
async fn helpers_in_a_join(cx: &mut Ctx<'_>, helpers_in_a_join: u8) -> Outcome {
    let (a, b) = tokio::try_join!(on_a_branch(cx, "a"), on_a_branch(cx, "b"))?;
    let (c, d) = tokio::join!(id_length(cx), id_length(cx));
    #[step]
    let sum = usize::from(a + b) + c + d;
    generic_alias(cx, sum).await.map(|_| helpers_in_a_join)
}

#[workflow]
async fn names_its_context_in_a_string(cx: &mut Ctx<'_>) -> Result<String, Failure> {
    tokio::join!(id_length(cx), id_length(cx));
    Ok(format!("{cx:?}"))
}

fn main() {}
