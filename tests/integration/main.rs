//! The integration tests, in one binary.

mod admin;
mod adoption;
mod batches;
mod bulk;
mod callbacks;
mod cancellation;
mod chaos;
mod children;
mod citus;
mod command;
mod consumed;
mod contract;
mod counts;
mod dashboard;
mod dedupe;
mod deploys;
mod design;
mod edits;
mod embedded;
mod endings;
mod failover;
mod failures;
mod faults;
mod fit;
mod group_commit;
mod growth;
mod guest;
mod isolation;
mod kept_slots;
mod kit;
mod launch;
mod layers;
mod limits;
mod log;
mod long_lives;
mod lost_replies;
mod manual;
mod mending;
mod notify;
mod observability;
mod order;
mod plans;
mod polling;
mod production;
mod progress;
mod queues;
mod random_programs;
mod rates;
mod recovery;
mod releases;
mod requests;
mod retention;
mod retries;
mod retry;
mod round_trip;
mod routines;
mod sagas;
mod schedules;
mod shards;
mod signal_stress;
mod signals;
mod slow_links;
mod start;
mod start_with_signal;
mod states;
mod steps;
mod stored;
mod tags;
mod timers;
mod tx_steps;
mod tx_steps_cut_short;

/// The executable of a worker for the workflows in `support`.
const WORKER: &str = env!("CARGO_BIN_EXE_test-worker");

/// Like `assert!(text.contains(..))` for each part, showing the text.
#[macro_export]
macro_rules! assert_has {
    ($text:expr, $($part:expr),+ $(,)?) => {{
        let text = $text.to_string();
        $(assert!(text.contains($part), "{:?} is not in {text:?}", $part);)+
    }};
}
