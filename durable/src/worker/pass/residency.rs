//! What a pass occupies in its worker: a slot while it has steps to run, and otherwise a place in memory, or one among the
//! runs that are finishing.

use std::future::pending;

use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

use crate::worker::Worker;

pub(in crate::worker) struct Residency {
    occupancy: Mutex<Occupancy>,
    /// All steps of a run share one slot, so this lets only one of them wait for it at a time.
    acquiring: tokio::sync::Mutex<()>,
}

enum Occupancy {
    Slot {
        _permit: OwnedSemaphorePermit,
    },
    Memory {
        _permit: OwnedSemaphorePermit,
    },
    Finishing {
        _permit: OwnedSemaphorePermit,
    },
    /// The pass holds no permit, and stays in memory whether or not there is room. It is waiting to begin a monitored
    /// pass, or for a Citus node that is down.
    Pinned,
}

impl Residency {
    pub fn new(slot: OwnedSemaphorePermit) -> Self {
        Self { occupancy: Mutex::new(Occupancy::Slot { _permit: slot }), acquiring: tokio::sync::Mutex::new(()) }
    }

    pub(super) fn has_slot(&self) -> bool {
        matches!(*self.occupancy.lock(), Occupancy::Slot { .. })
    }

    pub async fn take_slot(&self, worker: &Worker) {
        if self.has_slot() {
            return;
        }
        let _acquiring = self.acquiring.lock().await;
        if !self.has_slot() {
            let Ok(_permit) = worker.slots.clone().acquire_owned().await else { return pending().await };
            *self.occupancy.lock() = Occupancy::Slot { _permit };
        }
    }

    pub fn give_up_slot(&self) {
        if self.has_slot() {
            *self.occupancy.lock() = Occupancy::Pinned;
        }
    }

    /// Gives up the slot of a run that has only its result left to commit, unless too many are finishing already.
    pub(super) fn finish_without_slot(&self, worker: &Worker) {
        if self.has_slot()
            && let Ok(_permit) = worker.finishing.clone().try_acquire_owned()
        {
            *self.occupancy.lock() = Occupancy::Finishing { _permit };
        }
    }

    /// Gives up the slot and stays in memory. Returns false if there is no room there.
    pub(super) fn wait_in_memory(&self, worker: &Worker) -> bool {
        if !matches!(*self.occupancy.lock(), Occupancy::Memory { .. }) {
            let Ok(_permit) = worker.residents.clone().try_acquire_owned() else { return false };
            *self.occupancy.lock() = Occupancy::Memory { _permit };
        }
        true
    }
}
