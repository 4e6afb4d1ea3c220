//! Which layers hold the tokens that have been reserved. Until they do, their pages hold another sequence's.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

/// The layers that the tokens of one reservation have been written to. Clones are the same record.
#[derive(Debug, Clone)]
pub(super) struct Writes {
    layers: Arc<Mutex<BTreeSet<usize>>>,
    writer: Weak<()>,
}

/// A step holds this for as long as it can add to a record.
pub(super) type Writer = Arc<()>;

impl Writes {
    pub fn new(layers: BTreeSet<usize>) -> (Self, Writer) {
        let writer = Writer::default();
        (Self { layers: Arc::new(Mutex::new(layers)), writer: Arc::downgrade(&writer) }, writer)
    }

    pub fn layers(&self) -> MutexGuard<'_, BTreeSet<usize>> {
        self.layers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_final(&self) -> bool {
        self.writer.strong_count() == 0
    }
}

/// The reservations of a sequence that some layer still lacks, each with its first token.
#[derive(Debug, Clone, Default)]
pub(super) struct Unwritten(Vec<(usize, Writes)>);

impl Unwritten {
    /// Forgets the reservations that all `layers` hold. It also forgets those that lack no layer but what the one before
    /// them lacks for good, or the list would grow with every step of a model that leaves a layer unused.
    pub fn prune(&mut self, layers: usize) {
        self.0.retain(|(_, writes)| writes.layers().len() < layers);
        self.0.dedup_by(|(_, later), (_, earlier)| {
            let (is_final, earlier) = (earlier.is_final(), earlier.layers().clone());
            is_final && earlier.is_subset(&later.layers())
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
            (*writes, _) = Writes::new(layers);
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
