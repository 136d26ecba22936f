//! A worker for the workflows in `support`.

use support::bank::{credit, transfer};
use support::job::{job, tick};
use support::payroll::payroll;
use support::script::script;

fn main() -> anyhow::Result<()> {
    support::worker::serve("worker process", |builder| {
        let builder = builder.register::<script>().register::<job>().register::<tick>();
        builder.register::<transfer>().register::<credit>().register::<payroll>()
    })
}
