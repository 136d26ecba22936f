//! The order in which outcomes reach a workflow.
//!
//! When several outcomes are ready, as in a `select!`, the first pass and every replay must pick the same one. So an
//! outcome is assigned a number before it is written, and is not delivered while a lower number may still commit. The
//! workflow always gets the lowest-numbered outcome that it is awaiting. An outcome that commits later has a higher
//! number, and cannot change that choice in a replay.
//!
//! One outcome can count as committed before it is: that of a run's only open operation, if `worker/pass/ending.rs` expects it to
//! be the last.

use std::collections::BTreeMap;

pub(crate) struct Order<Op> {
    /// The highest number that has been assigned.
    last: i64,
    /// The numbers whose write is not yet known to have committed or failed.
    in_flight: BTreeMap<i64, Op>,
    /// The committed outcomes that the workflow is waiting for, by number.
    awaited: BTreeMap<i64, Op>,
}

impl<Op> Order<Op> {
    pub fn after(last: i64) -> Self {
        Self { last, in_flight: BTreeMap::new(), awaited: BTreeMap::new() }
    }

    pub fn assign(&mut self, op: Op) -> i64 {
        self.last += 1;
        self.in_flight.insert(self.last, op);
        self.last
    }

    /// Notes that the write with this number has committed, or never will.
    pub fn finish_write(&mut self, number: i64) {
        self.in_flight.remove(&number);
    }

    /// Whether no outcome is being written or waiting to be delivered.
    pub fn is_empty(&self) -> bool {
        self.in_flight.is_empty() && self.awaited.is_empty()
    }

    /// Whether no outcome with a lower number is being written or waiting to be delivered.
    pub fn is_first(&self, number: i64) -> bool {
        self.in_flight.range(..number).chain(self.awaited.range(..number)).next().is_none()
    }

    pub fn is_in_flight(&self, number: i64) -> bool {
        self.in_flight.contains_key(&number)
    }

    pub fn in_flight(&self) -> impl Iterator<Item = &Op> {
        self.in_flight.values()
    }

    /// Notes that an operation is waiting for its committed outcome.
    pub fn add_awaited(&mut self, number: i64, op: Op) {
        self.awaited.insert(number, op);
    }

    pub fn remove_awaited(&mut self, number: i64) {
        self.awaited.remove(&number);
    }

    /// Takes the operation whose outcome is to be delivered next. `None` while a lower number may still commit.
    pub fn next(&mut self) -> Option<Op> {
        let lowest = self.awaited.first_entry()?;
        self.in_flight.keys().next().is_none_or(|in_flight| lowest.key() < in_flight).then(|| lowest.remove())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outcome_waits_until_every_lower_number_has_committed_or_failed() {
        let mut order = Order::after(7);
        let [failed, slow, fast] = ["failed", "slow", "fast"].map(|op| order.assign(op));
        assert_eq!(failed, 8);
        order.finish_write(fast);
        order.add_awaited(fast, "fast");
        order.finish_write(failed);
        assert_eq!(order.next(), None);
        order.finish_write(slow);
        order.add_awaited(slow, "slow");
        assert_eq!([order.next(), order.next(), order.next()], [Some("slow"), Some("fast"), None]);
    }
}
