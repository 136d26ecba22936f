//! What `durable/sql/README.md` asks of the routines so that they run on Citus.

use std::collections::{BTreeMap, BTreeSet};

use support::shards::Sharded;

use crate::routines::{created_in, texts_under};

const SHARDED: [&str; 10] = [
    "runs",
    "inputs",
    "results",
    "checkpoints",
    "failed_attempts",
    "messages",
    "wakes",
    "updates",
    "interventions",
    "tag_values",
];

/// The text of each function in these folders, by name.
fn functions(folder: &str) -> BTreeMap<String, String> {
    let text = texts_under(folder).concat();
    let definitions = text.split("\nCREATE OR REPLACE ").filter_map(|it| it.strip_prefix("FUNCTION durable."));
    let without_comments =
        |text: &str| text.lines().filter_map(|line| line.split("--").next()).collect::<Vec<_>>().join("\n");
    definitions.map(|it| (it.split('(').next().unwrap().to_owned(), without_comments(it))).collect()
}

/// The objects of the schema that this text names.
fn names_in(text: &str) -> impl Iterator<Item = &str> {
    text.split("durable.")
        .skip(1)
        .filter_map(|rest| rest.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next())
}

fn shard_routines() -> BTreeSet<String> {
    let list = functions("citus/routines").remove("shard_routines").unwrap();
    list.lines().filter_map(|line| Some(line.strip_prefix("    ('")?.split('\'').next()?.to_owned())).collect()
}

#[test]
fn citus_replaces_only_the_hooks_and_the_routing() {
    let (plain, hooks) = (functions("routines"), include_str!("../../../durable/sql/routines/citus_hooks.sql"));
    let replaced = created_in("citus/routines").into_iter().map(|(_, name)| name);
    let others: BTreeSet<String> = replaced
        .filter(|name| plain.contains_key(name) && !hooks.contains(&format!("FUNCTION durable.{name}(")))
        .collect();
    assert_eq!(Vec::from_iter(others), ["allow_commit", "begin_marked", "begin_tx_step_for", "scan_cost", "take_due"]);
}

/// Without that, the row's lock would stay behind on the old node if the shard were moved.
#[test]
fn a_runs_row_is_locked_only_after_its_shard() {
    let on_shards = shard_routines();
    let locks_row = |statement: &&str| {
        let table = statement.rsplit_once(" FOR ").or(statement.rsplit_once("\nFOR ")).and_then(|(before, mode)| {
            ["UPDATE", "KEY SHARE", "NO KEY UPDATE", "SHARE"].iter().find(|it| mode.starts_with(**it))?;
            names_in(before.rsplit_once("FROM ")?.1).next()
        });
        table.is_some_and(|table| SHARDED.contains(&table) || table == "held_back")
    };
    let mut unguarded = Vec::new();
    for (name, text) in functions("routines").into_iter().filter(|(name, _)| !on_shards.contains(name)) {
        let before_shard_lock = text.split("durable.lock_shard(").next().unwrap();
        unguarded.extend(before_shard_lock.split(';').find(locks_row).map(|_| name));
    }
    // Citus replaces `begin_tx_step_for`, and `write_checkpoint` does nothing there. The others first call what locks the shard.
    assert_eq!(
        unguarded,
        ["apply_wakes", "begin_tx_step_for", "complete_termination", "delete_run", "write_checkpoint"]
    );
}

#[tokio::test]
async fn a_shard_routine_names_only_what_its_node_has() {
    let world = Sharded::new().await.world;
    let listed = include_str!("../../../durable/sql/citus/routines/nodes.sql").split(['{', '}']).nth(1).unwrap();
    let on_nodes: Vec<&str> = listed.split(',').map(str::trim).chain(["claim"]).collect();
    let copies = world
        .texts("SELECT prosrc FROM pg_proc WHERE pronamespace = 'durable'::regnamespace AND proname ~ '_(1|here)$'")
        .await;
    assert!(copies.len() > shard_routines().len());
    for copy in &copies {
        for name in names_in(copy) {
            assert!(name.ends_with(|c: char| c.is_ascii_digit()) || on_nodes.contains(&name), "{name} in\n{copy}");
        }
    }
}
