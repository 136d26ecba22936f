//! A worker for the workflows in `support`.

use support::bank::{credit, transfer};
use support::dividends::{self, dividend};
use support::job::{job, tick};
use support::payroll::payroll;
use support::script::script;
use support::shop::{approved_order, cart};

fn main() -> anyhow::Result<()> {
    support::worker::serve("worker process", |builder| {
        let builder = builder
            .register::<script>()
            .register::<job>()
            .register::<tick>()
            .register::<cart>()
            .register::<approved_order>()
            .register::<dividend>()
            .secret_key("chaos", dividends::KEY);
        builder.register::<transfer>().register::<credit>().register::<payroll>()
    })
}
