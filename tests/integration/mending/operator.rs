//! An operator who pauses, cancels, retries, forks and supplies at random, and then does what the refusals say until the run completes.
//!
//! The check goes by the program's own tree, and knows nothing of how the engine finds dependencies.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use durable::admin::{Action, Operator};
use durable::{Engine, Error};
use fastrand::Rng;
use support::World;
use support::payroll::{Node, depends_on, payroll};
use tokio::time::sleep;

use crate::chaos::load::persist;

/// The time, and the whole row of each unfinished run of a family.
const UNFINISHED: &str = "
    SELECT concat(now(), ' ', to_json(r)) FROM durable.runs r JOIN durable.inputs i ON i.workflow_id = r.id AND i.run_id = r.run_id
    WHERE finished_at IS NULL AND input->>'family' = $1";

/// A run, its forks and their children.
pub struct Family<'w> {
    world: &'w World,
    client: &'w Engine,
    name: String,
    program: Node,
    /// The keys of the root run's operations, with the paths of their nodes.
    keys: Vec<(String, String)>,
    /// The id of the latest fork.
    head: String,
    /// For each fork, the paths of the nodes that it may repeat, with what depends on them.
    choices: Vec<Vec<String>>,
    /// The actions that were carried out.
    pub actions: Vec<Action>,
}

/// How often a payment was made and refunded.
#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    paid: usize,
    refunded: usize,
}

/// The key that a refusal says to fork from.
fn advice_in(refusal: &str) -> Option<&str> {
    refusal.rsplit_once(" from \"")?.1.split('"').next()
}

impl<'w> Family<'w> {
    pub fn new(world: &'w World, client: &'w Engine, name: String, seed: u64) -> Self {
        let (program, mut keys) = (Node::of(seed), Vec::new());
        program.add_keys("", "", &mut HashMap::new(), &mut keys);
        Self { world, client, head: name.clone(), name, program, keys, choices: Vec::new(), actions: Vec::new() }
    }

    /// Runs one program under the operator, and checks it.
    pub async fn operate(world: &'w World, client: &'w Engine, name: String, mut rng: Rng) -> Self {
        let seed = rng.u64(..1 << 40);
        let mut family = Self::new(world, client, name, seed);
        for key in family.program.payments("") {
            for is_refund in [false, true].into_iter().filter(|_| rng.u8(..5) == 0).collect::<Vec<_>>() {
                family.sql(&format!("INSERT INTO broken VALUES ($1, '{key}', {is_refund})")).await;
            }
        }
        let start = || payroll::start(client, &family.name, family.name.clone(), seed, String::new());
        persist(|| async { Ok(start().await?) }).await;
        for _ in 0..rng.usize(..6) {
            sleep(Duration::from_millis(rng.u64(..300))).await;
            family.act_at_random(&mut rng).await;
        }
        family.sql("DELETE FROM broken WHERE family = $1").await;
        family.finish(&mut rng).await;
        assert_eq!(family.breaches().await, [""; 0], "{} of the seed {seed}, after {:?}", family.name, family.actions);
        family
    }

    async fn sql(&self, sql: &str) -> Vec<String> {
        let query = || sqlx::query_scalar(sqlx::AssertSqlSafe(sql)).bind(&self.name).fetch_all(&self.world.pool);
        persist(|| async { Ok(query().await?) }).await
    }

    async fn recorded(&self, condition: &str) -> Vec<(String, String)> {
        let sql =
            format!("SELECT key FROM durable.steps WHERE workflow_id = '{}' AND $1 <> '' AND {condition}", self.head);
        let recorded = self.sql(&sql).await;
        self.keys.iter().filter(|(key, _)| recorded.contains(key)).cloned().collect()
    }

    async fn act_at_random(&mut self, rng: &mut Rng) {
        match rng.u8(..9) {
            0 => drop(self.act(Action::cancel()).await),
            1..3 => drop(self.act(Action::retry()).await),
            3 => self.pay_by_hand(rng).await,
            4 => drop(self.sql("DELETE FROM broken WHERE family = $1 AND random() < 0.5").await),
            5 => {
                if self.act(Action::pause()).await.is_ok() {
                    sleep(Duration::from_millis(rng.u64(..300))).await;
                    drop(self.act(Action::unpause()).await);
                }
            }
            _ => {
                if let Some((key, _)) = rng.choice(self.recorded("true").await) {
                    drop(self.fork(&key).await);
                }
            }
        }
    }

    /// Makes a payment that has failed, if the engine takes that.
    async fn pay_by_hand(&mut self, rng: &mut Rng) {
        let failed = self.recorded("key !~ '@' AND error->>'kind' = 'error'").await;
        if let Some((key, path)) = rng.choice(failed)
            && self.act(Action::supply(key, "null")).await.is_ok()
        {
            let key = format!("by hand {}", self.actions.len());
            self.sql(&format!("INSERT INTO payments VALUES ($1, '{path}', false, '{key}')")).await;
        }
    }

    /// Returns the reason if the action is refused.
    async fn act(&mut self, action: Action) -> Result<(), String> {
        let (admin, by) = (self.client.admin(), Operator::new(&self.name).dedupe_key(self.actions.len().to_string()));
        let acted = persist(|| async {
            match admin.act(&self.head, &action, &by).await {
                Err(Error::Refused { reason, .. }) => Ok(Err(reason)),
                acted => Ok(acted.map(|_| Ok(()))?),
            }
        });
        acted.await.inspect(|()| self.actions.push(action))
    }

    async fn fork(&mut self, key: &str) -> Result<(), String> {
        let id = format!("{} fork {}", self.name, self.choices.len());
        let refunded_before = self.undone().await;
        self.act(Action::fork_as(key, &id)).await?;
        self.head = id;
        // A payment that has been refunded must be made again, and a child that has refunded one is started anew.
        let undone = refunded_before.into_iter().chain(self.undone().await);
        let undone = undone.map(|path| path.split_once('c').map_or(path.clone(), |(child, _)| child.to_owned()));
        let chosen = self.keys.iter().filter(|(other, _)| other == key).map(|(_, path)| path.clone());
        self.choices.push(chosen.chain(undone).collect());
        Ok(())
    }

    async fn undone(&self) -> Vec<String> {
        let tallies = self.tallies().await.into_iter();
        tallies.filter(|(_, tally)| tally.refunded > 0).map(|(key, _)| key).collect()
    }

    /// Approves whatever asks, and mends each failure by hand, with a retry, or with the fork that its refusal names.
    async fn finish(&mut self, rng: &mut Rng) {
        let (began, mut said) = (Instant::now(), Vec::new());
        loop {
            // The condition on the worker lets two indexes find the runs, of which a long chaos run leaves very many.
            let unapproved = "
                SELECT id FROM durable.runs r
                JOIN durable.inputs i ON i.workflow_id = r.id AND i.run_id = r.run_id
                WHERE (worker IS NOT NULL OR worker IS NULL AND status IN ('queued', 'waiting')) AND name = 'payroll' AND input->>'family' = $1";
            let ids = self.sql(unapproved).await;
            let approve = || {
                sqlx::query("SELECT durable.signal_workflow(id, 'approval', 'null') FROM unnest($1) AS id").bind(&ids)
            };
            persist(|| async { Ok(approve().execute(&self.world.pool).await?) }).await;
            let sql = format!(
                "SELECT concat(status, stall_reason) FROM durable.workflows WHERE id = '{}' AND $1 <> ''",
                self.head
            );
            let status = self.sql(&sql).await.remove(0);
            if began.elapsed() > Duration::from_secs(150) || self.choices.len() >= 30 {
                let story = persist(|| async { Ok(self.client.admin().story(&self.head).await?) }).await;
                let runs = self.sql(UNFINISHED).await;
                panic!("{} is {status}, after {:?} and {said:?}: {runs:#?} {story:#?}", self.head, self.actions);
            }
            match status.as_str() {
                "completed" => return,
                "failed" if rng.u8(..8) > 0 => self.pay_by_hand(rng).await,
                "failed" | "cancelled" if let Err(refusal) = self.act(Action::retry()).await => {
                    let refusal = match advice_in(&refusal) {
                        Some(key) => match self.fork(key).await {
                            Err(ref other) if let Some(key) = advice_in(other) => self.fork(key).await.err(),
                            forked => forked.err(),
                        },
                        // It was cancelled before it began.
                        None if self.recorded("true").await.is_empty() => return,
                        None => Some(refusal),
                    };
                    said.extend(refusal.filter(|it| said.last() != Some(it)));
                }
                _ => {}
            }
            sleep(Duration::from_millis(60)).await;
        }
    }

    async fn tallies(&self) -> BTreeMap<String, Tally> {
        let sql = "SELECT business_key || is_refund FROM (SELECT DISTINCT * FROM payments WHERE family = $1) made";
        let mut tallies = BTreeMap::<String, Tally>::new();
        for made in self.sql(sql).await {
            let tally = tallies.entry(made.trim_end_matches(char::is_alphabetic).to_owned()).or_default();
            *if made.ends_with("true") { &mut tally.refunded } else { &mut tally.paid } += 1;
        }
        tallies
    }

    /// The ways in which the family's payments break the rule.
    pub async fn breaches(&self) -> Vec<String> {
        let (tallies, mut found) = (self.tallies().await, Vec::new());
        let sql = format!(
            "SELECT id FROM durable.workflows WHERE id = '{}' AND status = 'cancelled' AND $1 <> ''",
            self.head
        );
        let never_began = !self.sql(&sql).await.is_empty();
        for key in self.program.payments("") {
            let tally @ Tally { paid, refunded } = tallies.get(&key).copied().unwrap_or_default();
            let chosen = self.choices.iter().filter(|paths| paths.iter().any(|path| depends_on(&key, path))).count();
            let breach = match () {
                () if refunded > paid => "is refunded twice",
                () if paid > 1 + chosen => "is repeated",
                () if paid == refunded && !never_began => "is not made",
                () => continue,
            };
            found.push(format!("{key} {breach}: {tally:?}"));
        }
        found
    }
}
