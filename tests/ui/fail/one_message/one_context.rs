use durable::{Ctx, Failure, Signal, step, workflow};

const GO: Signal<()> = Signal::new("go");

#[step]
async fn book(what: &str) -> Result<usize, Failure> {
    Ok(what.len())
}

#[workflow]
async fn joins(cx: &mut Ctx<'_>) -> Result<usize, Failure> {
    let (flight, hotel) = tokio::join!(book(cx, "flight"), book(cx, "hotel"));
    Ok(flight? + hotel?)
}

#[workflow]
async fn selects(cx: &mut Ctx<'_>) -> Result<(), Failure> {
    let mut side = cx.branch("side");
    tokio::select! {
        biased;
        go = side.receive(GO).into_future() => go,
        booked = book(&mut side, "car") => booked.map(drop),
    }
}

fn main() {}
