//! Random programs that pay people, for operators to mend. What the payment service has seen is in the table `payments`.
//!
//! A program is a tree. Each node has a path such as `s0.f2.s1`, whose letters say how each node around it runs its parts. A leaf's
//! path is its business key, which stays the same in every retry and fork.

use std::collections::HashMap;
use std::time::Duration;

use durable::{Attempt, Ctx, Failure, Signal, step, tx_step, workflow};
use fastrand::Rng;
use futures_util::future::{BoxFuture, join_all};
use sqlx::PgConnection;

use crate::Outside;

/// A payment is a distinct `idempotency_key`. One that is in `broken` fails with no effect.
pub const TABLES: &str = "
    CREATE TABLE payments (family text, business_key text, is_refund boolean, idempotency_key text);
    CREATE INDEX ON payments (family);
    CREATE TABLE broken (family text, business_key text, is_refund boolean)";

pub const APPROVAL: Signal<()> = Signal::new("approval");

pub enum Node {
    Pay,
    /// A payment in a tx step.
    Book,
    /// A payment, and a compensation that refunds it.
    Saga,
    /// Fails unless a signal comes soon.
    Approval,
    Child(Box<Node>),
    Sequence(Vec<Node>),
    Join(Vec<Node>),
    /// With its limit, and whether it stops at the first failure.
    FanOut(Vec<Node>, usize, bool),
}

impl Node {
    /// A third of the programs have compensations.
    pub fn of(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self::Sequence((0..2).map(|_| Self::random(&mut rng, 2, seed.is_multiple_of(3))).collect())
    }

    fn random(rng: &mut Rng, depth: u32, has_sagas: bool) -> Self {
        if depth == 0 || rng.u8(..6) == 0 {
            return match rng.u8(..12) {
                0 => Self::Approval,
                1..3 => Self::Book,
                3..7 if has_sagas => Self::Saga,
                _ => Self::Pay,
            };
        }
        let (kind, limit) = (rng.u8(..8), rng.usize(1..3));
        let mut parts = |n| (0..n).map(|_| Self::random(rng, depth - 1, has_sagas)).collect::<Vec<_>>();
        match kind {
            0 => Self::Sequence(parts(2)),
            1..3 => Self::Join(parts(2)),
            3..5 => Self::FanOut(parts(3), limit, false),
            5 => Self::FanOut(parts(3), limit, true),
            6 => Self::FanOut(parts(3).into_iter().map(|part| Self::Child(Box::new(part))).collect(), limit, false),
            _ => Self::Child(Box::new(Self::Sequence(parts(2)))),
        }
    }

    /// Its parts, with their paths.
    pub fn parts(&self, path: &str) -> Vec<(String, &Node)> {
        let (letter, parts) = match self {
            Self::Child(part) => ('c', std::slice::from_ref(&**part)),
            Self::Sequence(parts) => ('s', &parts[..]),
            Self::Join(parts) => ('j', &parts[..]),
            Self::FanOut(parts, ..) => ('f', &parts[..]),
            _ => return Vec::new(),
        };
        parts.iter().enumerate().map(|(n, part)| (format!("{path}{letter}{n}."), part)).collect()
    }

    fn at(&self, own: &str, wanted: &str) -> Option<&Node> {
        if own == wanted {
            return Some(self);
        }
        self.parts(own).into_iter().find_map(|(path, part)| part.at(&path, wanted))
    }

    /// The business keys of its payments.
    pub fn payments(&self, path: &str) -> Vec<String> {
        match self {
            Self::Pay | Self::Book | Self::Saga => vec![path.to_owned()],
            _ => self.parts(path).into_iter().flat_map(|(path, part)| part.payments(&path)).collect(),
        }
    }

    /// Adds the keys that the engine gives this node's operations in the root run, each with the path of its node.
    pub fn add_keys(
        &self,
        path: &str,
        branch: &str,
        uses: &mut HashMap<String, u32>,
        keys: &mut Vec<(String, String)>,
    ) {
        let mut counted = |name: &str| {
            let count = uses.entry(format!("{branch}{name}")).and_modify(|count| *count += 1).or_insert(1);
            if *count == 1 { format!("{branch}{name}") } else { format!("{branch}{name}#{count}") }
        };
        let own = match self {
            Self::Pay => vec![counted("pay")],
            Self::Book => vec![counted("book")],
            Self::Saga => vec![counted("saga") + "/pay"],
            Self::Approval => vec![counted("@receive:approval"), counted("@deadline:approval")],
            Self::Child(_) => vec![counted("@result:payroll"), counted("@child:payroll")],
            Self::Sequence(_) => {
                return self.parts(path).iter().for_each(|(path, part)| part.add_keys(path, branch, uses, keys));
            }
            Self::Join(_) | Self::FanOut(..) => {
                let outer = counted("all");
                for (n, (path, part)) in self.parts(path).iter().enumerate() {
                    part.add_keys(path, &format!("{outer}/{n}/"), uses, keys);
                }
                return;
            }
        };
        keys.extend(own.into_iter().map(|key| (key, path.to_owned())));
    }
}

/// Whether the node at `path` is the one at `chosen`, is inside it, or comes after it in a sequence.
pub fn depends_on(path: &str, chosen: &str) -> bool {
    let mut pairs = path.split_terminator('.').zip(chosen.split_terminator('.'));
    pairs.find(|(own, other)| own != other).is_none_or(|(own, other)| own.starts_with('s') && own > other)
}

async fn transfer(
    db: &mut PgConnection,
    attempt: &Attempt,
    family: &str,
    key: &str,
    is_refund: bool,
) -> sqlx::Result<bool> {
    let sql = "INSERT INTO payments SELECT $1, $2, $3, $4
               WHERE NOT EXISTS (SELECT FROM broken WHERE (family, business_key, is_refund) = ($1, $2, $3))";
    let insert = sqlx::query(sql).bind(family).bind(key).bind(is_refund).bind(attempt.idempotency_key());
    Ok(insert.execute(db).await?.rows_affected() > 0)
}

fn unless_broken(is_made: bool, key: &str) -> Result<(), Failure> {
    if is_made { Ok(()) } else { Err(Failure::permanent(format!("{key} is broken"))) }
}

/// It lasts through an outage, and for a moment after its effect, so that an operator can come in between.
#[step]
async fn pay(
    #[state] outside: &Outside,
    #[attempt] attempt: &Attempt,
    family: &str,
    key: &str,
    is_refund: bool,
) -> Result<(), Failure> {
    loop {
        let made = async { transfer(&mut *outside.0.acquire().await?, attempt, family, key, is_refund).await }.await;
        tokio::time::sleep(Duration::from_millis(fastrand::u64(..40))).await;
        if let Ok(is_made) = made {
            return unless_broken(is_made, key);
        }
    }
}

#[tx_step]
async fn book(tx: &mut PgConnection, #[attempt] attempt: &Attempt, family: &str, key: &str) -> Result<(), Failure> {
    unless_broken(transfer(tx, attempt, family, key, false).await?, key)
}

#[derive(Clone, Copy)]
struct Program<'a> {
    family: &'a str,
    seed: u64,
}

fn run<'a>(
    cx: &'a mut Ctx<'_>,
    program: Program<'a>,
    node: &'a Node,
    path: String,
) -> BoxFuture<'a, Result<(), Failure>> {
    let (Program { family, seed }, parts) = (program, node.parts(&path));
    Box::pin(async move {
        match node {
            Node::Pay => pay(cx, family, &path, false).await,
            Node::Book => book(cx, family, &path).await,
            Node::Saga => {
                let (mut cx, family) = (cx.branch("saga"), family.to_owned());
                pay(&mut cx, &family, &path, false).await?;
                cx.compensate("refund", move |mut cx| async move { pay(&mut cx, &family, &path, true).await });
                Ok(())
            }
            Node::Approval => {
                let answer = cx.receive(APPROVAL).timeout(Duration::from_millis(400)).await?;
                answer.ok_or_else(|| Failure::permanent(format!("{path} is not approved")))
            }
            Node::Child(_) => payroll::child(cx, family.to_owned(), seed, parts[0].0.clone()).await,
            Node::Sequence(_) => {
                for (path, part) in parts {
                    run(cx, program, part, path).await?;
                }
                Ok(())
            }
            Node::Join(_) => {
                let mut all = cx.branch("all");
                let mut branches: Vec<_> = (0..parts.len()).map(|n| all.branch(n)).collect();
                let each = branches.iter_mut().zip(parts).map(|(cx, (path, part))| run(cx, program, part, path));
                join_all(each.collect::<Vec<_>>()).await.into_iter().collect()
            }
            Node::FanOut(_, limit, stops) => {
                let each = move |mut cx, (_, (path, part))| async move { run(&mut cx, program, part, path).await };
                let items = parts.into_iter().enumerate();
                match stops {
                    true => cx.try_fan_out("all", *limit, items, |(n, _)| *n, each).await.map(drop),
                    false => cx.fan_out("all", *limit, items, |(n, _)| *n, each).await?.into_iter().collect(),
                }
            }
        }
    })
}

/// Runs the node at `path` of the program with this seed.
#[workflow]
pub async fn payroll(cx: &mut Ctx<'_>, family: String, seed: u64, path: String) -> Result<(), Failure> {
    let root = Node::of(seed);
    run(cx, Program { family: &family, seed }, root.at("", &path).unwrap(), path.clone()).await
}
