//! Which layers hold the tokens that have been reserved. Until they do, their pages hold another sequence's.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

/// The layers that the tokens of one reservation have been written to. Clones are the same record.
#[derive(Debug, Clone)]
pub(super) struct Writes(Arc<Mutex<BTreeSet<usize>>>);

impl Writes {
    pub fn new(layers: BTreeSet<usize>) -> Self {
        Self(Arc::new(Mutex::new(layers)))
    }

    pub fn layers(&self) -> MutexGuard<'_, BTreeSet<usize>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The reservations of a sequence that some layer still lacks, each with its first token.
#[derive(Debug, Clone, Default)]
pub(super) struct Unwritten(Vec<(usize, Writes)>);

impl Unwritten {
    /// Forgets the reservations that all `layers` hold. It also forgets those that lack no layer but what the one before
    /// them lacks, or the list would grow with every step of a model that leaves a layer unused.
    pub fn prune(&mut self, layers: usize) {
        self.0.retain(|(_, writes)| writes.layers().len() < layers);
        self.0.dedup_by(|(_, later), (_, earlier)| {
            let earlier = earlier.layers().clone();
            earlier.is_subset(&later.layers())
        });
    }

    pub fn push(&mut self, first_token: usize, writes: Writes) {
        self.0.push((first_token, writes));
    }

    pub fn of_prefix(&self, prefix: usize) -> Self {
        Self(self.0.iter().filter(|(first, _)| *first < prefix).cloned().collect())
    }

    /// For tokens that are copied. The copy gets nothing that is written later.
    pub fn freeze(&mut self) {
        for (_, writes) in &mut self.0 {
            let layers = writes.layers().clone();
            *writes = Writes::new(layers);
        }
    }

    /// For a sequence whose tokens from `position` on are copies of later ones.
    pub fn moved_to(mut self, position: usize) -> Self {
        self.freeze();
        self.0.iter_mut().for_each(|(first, _)| *first = position.min(*first));
        self
    }

    pub fn iter(&self) -> impl Iterator<Item = &Writes> {
        self.0.iter().map(|(_, writes)| writes)
    }
}
