//! The manual's code, with what it takes for granted.
#![cfg(test)]
#![allow(
    unused,
    unnameable_test_items,
    redundant_semicolons,
    clippy::too_many_arguments,
    clippy::unnecessary_operation
)]

use std::time::{Duration, SystemTime};

use durable::testing::{Kit, ReplayCheck};
use durable::*;
use serde::{Deserialize, Serialize};
use sqlx::{PgPool, PgTransaction};

include!(concat!(env!("OUT_DIR"), "/blocks.rs"));

const APPROVAL: Signal<bool> = Signal::new("approval");
const DAY: Duration = Duration::from_secs(86_400);

#[derive(Clone, Serialize, Deserialize, RoundTrip)]
struct Order;
#[derive(Serialize, Deserialize, RoundTrip)]
struct Line;
#[derive(Serialize)]
struct Photo {
    id: u64,
}
struct Trip {
    flight: String,
    hotel: String,
}
struct Message {
    tenant: String,
}

struct Gateway;
impl Gateway {
    fn charges_for(&self, id: &str) -> usize {
        id.len()
    }
}

struct Mailer;
#[derive(Debug, thiserror::Error)]
#[error("not sent")]
enum MailError {
    Throttled(Duration),
}
impl Mailer {
    async fn send(&self, message: &Message) -> Result<(), MailError> {
        Ok(())
    }
}

async fn copy_page(page: u64) -> Result<bool, Failure> {
    Ok(false)
}

async fn insert_order(tx: &mut PgTransaction<'_>, order: &Order) -> sqlx::Result<()> {
    Ok(())
}

/// Declares steps that do nothing.
macro_rules! steps {
    ($($name:ident($input:ty) -> $output:ty;)+) => {$(
        #[step]
        async fn $name(input: $input) -> Result<$output, Failure> {
            Ok(Default::default())
        }
    )+};
}
steps! {
    bill(u32) -> ();
    book(&str) -> u32;
    charge(&Order) -> String;
    refund(&str) -> ();
    resize(&Photo) -> ();
    screen(&Order) -> ();
    ship(&Order) -> ();
}

/// The same for workflows.
macro_rules! workflows {
    ($($name:ident($($input:ident: $type:ty)?);)+) => {$(
        #[workflow]
        async fn $name(cx: &mut Ctx<'_> $(, $input: $type)?) -> Result<String, Failure> {
            Ok(String::new())
        }
    )+};
}
workflows! {
    checkout(order: Order);
    export(request: String);
    print_label(parcel: u64);
    remind(user: u64);
    send_survey(customer: u64);
    trial();
}
