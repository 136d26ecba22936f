//! What applications store in the database for the whole fleet: queues' limits, rate limits and schedules.

mod queue;
mod rate;
mod schedule;
mod timing;

pub use queue::Queue;
pub use rate::{Rate, RateLimit};
pub use schedule::{Missed, Overlap, Schedule};
pub(crate) use timing::Timing;

use std::collections::HashMap;

use super::Encoding;
use crate::Error;

/// A [`Queue`], a [`RateLimit`] or a [`Schedule`], for [`Builder::declare`](crate::Builder::declare) and
/// [`Engine::declare`](crate::Engine::declare).
#[derive(Debug)]
pub struct Declaration(pub(crate) Kind);

#[derive(Debug)]
pub(crate) enum Kind {
    Queue(Queue),
    RateLimit(RateLimit),
    Schedule(Box<Schedule>),
}

macro_rules! declarable {
    ($($kind:ident),*) => {$(
        impl From<$kind> for Declaration {
            fn from(declared: $kind) -> Self {
                Self(Kind::$kind(declared.into()))
            }
        }
    )*};
}
declarable!(Queue, RateLimit, Schedule);

impl Declaration {
    pub(crate) fn check(&self, encoding: &Encoding) -> Result<(), Error> {
        match &self.0 {
            Kind::Queue(queue) => queue.check(),
            Kind::RateLimit(limit) => limit.check(),
            Kind::Schedule(schedule) => schedule.check(encoding).map(drop),
        }
    }

    /// Checks each declaration, and refuses two of which one would replace the other with something else.
    pub(crate) fn check_all(declarations: &[Self], encoding: &Encoding) -> Result<(), Error> {
        let mut by_name = HashMap::new();
        for declaration in declarations {
            declaration.check(encoding)?;
            let (kinds, name) = match &declaration.0 {
                Kind::Queue(queue) => ("queues", &queue.name),
                Kind::RateLimit(limit) => ("rate limits", &limit.name),
                Kind::Schedule(schedule) => ("schedules", &schedule.name),
            };
            let differs = match (by_name.insert((kinds, name), &declaration.0), &declaration.0) {
                (Some(Kind::Queue(earlier)), Kind::Queue(queue)) => earlier != queue,
                (Some(Kind::RateLimit(earlier)), Kind::RateLimit(limit)) => earlier != limit,
                (Some(Kind::Schedule(earlier)), Kind::Schedule(schedule)) => {
                    earlier.settings(encoding)? != schedule.settings(encoding)?
                }
                _ => false,
            };
            if differs {
                return Err(Error::config(format!(
                    "two different {kinds} are named {name:?}: rename one, or remove it"
                )));
            }
        }
        Ok(())
    }
}

/// Refuses a limit of zero, which would let nothing through, and one that is too large for a Postgres `integer`.
fn check_count(what: &'static str, count: Option<u32>) -> Result<(), Error> {
    match count {
        Some(count) if count == 0 || i32::try_from(count).is_err() => {
            Err(Error::invalid(what, format!("is {count}, and must be from 1 to {}", i32::MAX)))
        }
        _ => Ok(()),
    }
}
