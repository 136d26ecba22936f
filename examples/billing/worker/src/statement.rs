//! The year's statement: a file that is made, and then uploaded in parts.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use durable::{Attempt, Blob, Ctx, Failure, step, workflow};

use crate::books::read_invoices;

const PART_BYTES: usize = 32;

/// Gives the name of the file in the archive. As a child, it has the subscription's caller, and so sees that tenant's invoices.
#[workflow]
pub async fn statement(cx: &mut Ctx<'_>, subscription: String) -> Result<String, Failure> {
    let invoices = read_invoices(cx, &subscription).await?;
    let file = render(cx, &invoices).await?;
    let name = format!("{subscription}.csv");
    Archive::upload(cx, &name, &file).await?;
    Ok(name)
}

#[step]
async fn render(invoices: &[(i64, i64)]) -> Result<Blob, Failure> {
    let rows: String = invoices.iter().map(|(month, cents)| format!("{month},{cents}\n")).collect();
    Ok(Blob(format!("month,cents\n{rows}").into_bytes()))
}

/// A client of the object store, for which a map of each file's parts stands in.
#[derive(Default)]
pub struct Archive(Mutex<BTreeMap<(String, usize), Vec<u8>>>);

impl Archive {
    /// After a crash or a silent connection, the next attempt goes on from the last part that was stored.
    #[step(heartbeat = "30s", retries = 5)]
    async fn upload(&self, #[attempt] attempt: &Attempt, name: &str, file: &Blob) -> Result<(), Failure> {
        let stored: usize = attempt.last_heartbeat()?.unwrap_or(0);
        for (number, part) in file.chunks(PART_BYTES).enumerate().skip(stored) {
            self.0.lock().unwrap_or_else(PoisonError::into_inner).insert((name.to_owned(), number), part.to_vec());
            attempt.heartbeat(number + 1).await?;
        }
        Ok(())
    }

    pub fn download(&self, name: &str) -> Vec<u8> {
        let parts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        parts.iter().filter(|((file, _), _)| file == name).flat_map(|(_, part)| part.clone()).collect()
    }
}
