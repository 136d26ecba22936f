//! The files of `sql/`, put together into the one statement that brings a schema up to date.

use std::sync::LazyLock;

use super::Schema;
use crate::Error;

/// The text of these files in this folder of `sql/`.
macro_rules! files {
    ($folder:literal: $($name:ident),+ $(,)?) => {
        &[$(include_str!(concat!("../../sql/", $folder, "/", stringify!($name), ".sql"))),+]
    };
}

struct Migration {
    /// Whether a worker that does not know this migration must refuse to run on it.
    breaking: bool,
    files: &'static [&'static str],
}

/// A migration's version is its place here, from 1. One that has been released never changes.
const MIGRATIONS: &[Migration] = &[
    Migration {
        breaking: true,
        files: files!("migrations/0001": runs, rate_limits, queues, types, starts, schedules, actions),
    },
    Migration {
        breaking: false,
        files: files!("migrations/0002": locks, indexes, faults, slot_counts, kept_histories, messages, tick_cancellations, mending, requests, tags, stall_notices, operating, shard_routines),
    },
];

/// The version of the newest migration.
pub(super) const KNOWN: i32 = MIGRATIONS.len() as i32;

/// A file comes after those with the views, and the functions in the language `sql`, that its definitions name.
const ROUTINES: &[&str] = files!("routines":
    renamed,
    time,
    citus_hooks,
    backend_tags,
    views,
    reads,
    rate_limits,
    ready_queues,
    queue_limits,
    kept_slots,
    slot_deadlocks,
    stall_notices,
    hand_off,
    pauses,
    claim,
    claim_order,
    start,
    debounce,
    schedules,
    polling,
    heartbeats,
    record,
    release,
    tx_step,
    fenced_writes,
    faults,
    sequences,
    messages,
    cancellation,
    requests,
    callbacks,
    wakes,
    inbox,
    children,
    deferred,
    continue_as_new,
    progress,
    long_attempts,
    takeover,
    dependencies,
    mending,
    mending_children,
    retry,
    fork,
    actions,
    fleet_actions,
    retention,
    listing,
    counting,
    tags,
    public_functions,
    public_views,
    run_states,
);

/// On a distributed schema, these are applied after the others, and replace some of them.
const CITUS_ROUTINES: &[&str] =
    files!("citus/routines": shards, guards, hooks, claim, routes, copies, routing, queries, settings, nodes);

/// A statement of PL/pgSQL, for a transaction that runs DDL.
pub(super) const NARROW_SEARCH_PATH: &str = include_str!("../../sql/migrate/narrow_search_path.sql");

/// What a schema records when this build's routines are applied to it.
pub(super) struct Digests {
    pub plain: String,
    pub distributed: String,
}

pub(super) static DIGESTS: LazyLock<Digests> = LazyLock::new(|| {
    let digest = |text: String| blake3::hash(text.as_bytes()).to_hex()[..16].to_owned();
    Digests { plain: digest(ROUTINES.concat()), distributed: digest(ROUTINES.concat() + &CITUS_ROUTINES.concat()) }
});

/// The SQL that brings this schema up to date from nothing or from any version, for an owner to run with `psql` or
/// among the application's own migrations. It is one statement, and does nothing if the schema is current.
///
/// It covers the tables and the functions, so run it again whenever you upgrade this library.
///
/// # Errors
///
/// If the name is not one that [`Builder::schema`](crate::Builder::schema) takes.
pub fn migration_sql(schema: &str) -> Result<String, Error> {
    Schema::new(schema).map(|schema| statement(&schema))
}

pub(super) fn statement(schema: &Schema) -> String {
    schema.qualify(&format!(
        include_str!("../../sql/migrate/main.sql"),
        narrow_search_path = NARROW_SEARCH_PATH,
        check_names = include_str!("../../sql/migrate/check_names.sql"),
        extend_grants = include_str!("../../sql/migrate/extend_grants.sql"),
        schema = schema.name(),
        breaking = MIGRATIONS.iter().map(|migration| migration.breaking.to_string()).collect::<Vec<_>>().join(", "),
        migrations = literals(MIGRATIONS.iter().map(|migration| migration.files.join("\n"))),
        routines = literals(ROUTINES),
        citus_routines = literals(CITUS_ROUTINES),
        digest = DIGESTS.plain,
        citus_digest = DIGESTS.distributed,
    ))
}

/// A list of dollar-quoted strings.
fn literals(texts: impl IntoIterator<Item: std::fmt::Display>) -> String {
    texts.into_iter().map(|text| format!("$file$\n{text}$file$")).collect::<Vec<_>>().join(", ")
}
