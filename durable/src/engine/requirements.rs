//! What the engine needs of the database's settings and of its role. `launch` and the checkup both report from here.

use std::time::Duration;

use crate::Error;
use crate::model::explained;
use crate::store::{Privileges, Settings, Store, sqlstate};

/// How many connections an engine opens beside its pool's.
const OWN_CONNECTIONS: u32 = 6;
/// Under a shorter timeout than this, ordinary statements and tx steps fail when the server is busy.
const SHORT_TIMEOUT: Duration = Duration::from_secs(1);
/// The timeouts that can stall a run, and what each of them ends.
const TIMEOUTS: [(&str, &str); 3] = [
    ("statement_timeout", "a checkpoint or a read that takes longer"),
    ("transaction_timeout", "a tx step that takes longer"),
    ("idle_in_transaction_session_timeout", "a tx step that spends longer between two statements"),
];

/// Something that is amiss, with its remedy.
#[cfg_attr(not(feature = "admin"), expect(dead_code))]
pub(crate) struct Finding {
    /// Whether it keeps runs from getting done, or a promise from being kept.
    pub is_problem: bool,
    pub text: String,
}

pub(crate) fn missing_privileges(Privileges { role, lacks, .. }: &Privileges) -> Option<Finding> {
    let text = format!(
        "the role {role:?} lacks {}. Have the owner grant what the manual lists under \"Privileges\"",
        lacks.join("; ")
    );
    (!lacks.is_empty()).then_some(Finding { is_problem: true, text })
}

/// Whether commits can be made, and whether they last.
pub(crate) fn weak_durability(settings: &Settings) -> Option<Finding> {
    let (is_problem, text) = match settings {
        Settings { is_standby: true, .. } => (true, "this server is a read-only standby: connect to the primary"),
        Settings { default_transaction_read_only: true, .. } => {
            (true, "default_transaction_read_only is on, so this connection is read-only: set it to off for this role")
        }
        Settings { fsync: false, .. } => (true, "fsync is off, so a power cut can lose checkpoints"),
        _ if settings.synchronous_commit == "local" && !settings.synchronous_standby_names.is_empty() => (
            false,
            "synchronous_commit is local, so commits do not wait for the synchronous standby, and a failover can lose \
             checkpoints and repeat steps: set it to on for this role",
        ),
        _ => return None,
    };
    Some(Finding { is_problem, text: text.to_owned() })
}

/// The settings under which some runs may stall. `pool_size` is that of the application's pool.
pub(crate) fn tight_settings(settings: &Settings, pool_size: u32) -> Vec<Finding> {
    let mut texts = Vec::new();
    for (name, ends) in TIMEOUTS {
        if let Some(timeout) = settings.timeout(name).filter(|timeout| *timeout < SHORT_TIMEOUT) {
            texts.push(format!(
                "{name} is {timeout:?}, so {ends} is repeated until its run stalls: raise it for this role, to at least {SHORT_TIMEOUT:?}"
            ));
        }
    }
    if let Some(limit) = settings.connection_limit.filter(|limit| *limit < pool_size.saturating_add(OWN_CONNECTIONS)) {
        texts.push(format!(
            "the CONNECTION LIMIT of this role or database is {limit}, and each worker may open {OWN_CONNECTIONS} connections \
             beside its pool's {pool_size}: raise the limit, or make the pool smaller"
        ));
    }
    if !settings.track_activities {
        texts.push(
            "track_activities is off, so a tx step whose connection goes silent is not noticed: set it to on"
                .to_owned(),
        );
    }
    texts.into_iter().map(|text| Finding { is_problem: false, text }).collect()
}

/// All that can be found. What cannot be read is left out.
async fn findings(store: &Store) -> Vec<String> {
    let mut findings = Vec::new();
    if let Ok(settings) = store.settings().await {
        findings.extend(weak_durability(&settings));
        findings.extend(tight_settings(&settings, store.connections.application.options().get_max_connections()));
    }
    findings.extend(store.privileges().await.ok().as_ref().and_then(missing_privileges));
    findings.into_iter().map(|finding| finding.text).collect()
}

pub(super) async fn log_findings(store: &Store) {
    for finding in findings(store).await {
        tracing::warn!("{finding}");
    }
}

/// Advances the sequences that a move of the database has left behind. If the role may not, that is an error for a worker, and
/// otherwise a warning, because a client may only be reading a subscriber. A role that cannot even check is not kept from
/// launching.
pub(super) async fn advance_sequences(store: &Store, is_worker: bool) -> Result<(), Error> {
    match store.advance_sequences().await {
        Ok(Some(problem)) if is_worker => return Err(Error::config(problem)),
        Ok(Some(problem)) => tracing::warn!("{problem}"),
        Ok(None) => {}
        Err(error) => tracing::debug!(%error, "could not check the sequences"),
    }
    Ok(())
}

/// If a missing privilege, a read-only transaction or a timeout has stopped a launch, adds the findings to its error.
pub(super) async fn add_findings(store: &Store, error: Error) -> Error {
    match error {
        Error::Database(error)
            if matches!(sqlstate(&error).as_deref(), Some("42501" | "25006" | "57014" | "25P03" | "25P04")) =>
        {
            let findings = findings(store).await;
            explained(error, |cause| findings.iter().fold(cause.to_owned(), |text, finding| text + "; " + finding))
                .into()
        }
        other => other,
    }
}
