//! Which sequence has which pages. This is all on the host.

use super::{
    CacheError,
    writes::{Unwritten, Writes},
};
use std::{
    collections::{HashMap, HashSet},
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

/// A sequence in a [`KvCache`](super::KvCache). No two are ever equal, even in different caches.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(u64);

impl fmt::Display for SequenceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sequence {}", self.0)
    }
}

/// Steps watch this, to know when a sequence's pages may be another's.
#[derive(Debug, Clone, Default)]
pub(super) struct Life(Arc<AtomicBool>);

impl Life {
    pub fn has_ended(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }
}

#[derive(Debug, Default)]
struct Sequence {
    pages: Vec<usize>,
    length: usize,
    life: Life,
    unwritten: Unwritten,
}

/// What a sequence will be after a step.
pub(super) struct Growth {
    pub sequence: SequenceId,
    pub life: Life,
    /// Of its earlier tokens.
    pub unwritten: Unwritten,
    pub pages: Vec<usize>,
    /// The positions of its new tokens.
    pub tokens: std::ops::Range<usize>,
}

#[derive(Debug)]
pub(super) struct Pages {
    pub size: usize,
    pub max_length: usize,
    layers: usize,
    /// The last is handed out first.
    free: Vec<usize>,
    /// How many sequences have each page.
    owners: Vec<usize>,
    sequences: HashMap<SequenceId, Sequence>,
}

impl Pages {
    pub fn new(count: usize, size: usize, max_length: usize, layers: usize) -> Self {
        Self {
            size,
            max_length,
            layers,
            free: (0..count).rev().collect(),
            owners: vec![0; count],
            sequences: HashMap::new(),
        }
    }

    pub fn free_count(&self) -> usize {
        self.free.len()
    }

    fn get(&self, sequence: SequenceId) -> Result<&Sequence, CacheError> {
        self.sequences.get(&sequence).ok_or(CacheError::UnknownSequence { sequence })
    }

    pub fn length(&self, sequence: SequenceId) -> Result<usize, CacheError> {
        Ok(self.get(sequence)?.length)
    }

    pub fn open(&mut self) -> SequenceId {
        self.insert(Sequence::default())
    }

    fn insert(&mut self, sequence: Sequence) -> SequenceId {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = SequenceId(NEXT.fetch_add(1, Ordering::Relaxed));
        sequence.pages.iter().for_each(|&page| self.owners[page] += 1);
        self.sequences.insert(id, sequence);
        id
    }

    pub fn release(&mut self, sequence: SequenceId) -> Result<(), CacheError> {
        let ended = self.sequences.remove(&sequence).ok_or(CacheError::UnknownSequence { sequence })?;
        ended.life.0.store(true, Ordering::SeqCst);
        for page in ended.pages {
            self.owners[page] -= 1;
            if self.owners[page] == 0 {
                self.free.push(page);
            }
        }
        Ok(())
    }

    /// Shares the prefix's whole pages. Both sequences may add to a page that it ends in, so the new one gets
    /// its own, and the caller copies from the first of the pair to the second.
    pub fn fork(
        &mut self,
        sequence: SequenceId,
        prefix: usize,
    ) -> Result<(SequenceId, Option<[usize; 2]>), CacheError> {
        let parent = self.get(sequence)?;
        if prefix > parent.length {
            return Err(CacheError::PrefixTooLong { sequence, length: parent.length, prefix });
        }
        let mut pages = parent.pages[..prefix.div_ceil(self.size)].to_vec();
        let (unwritten, mut copy) = (parent.unwritten.clone(), None);
        if let Some(last) = pages.last_mut().filter(|_| !prefix.is_multiple_of(self.size)) {
            let own = self.free.pop().ok_or(CacheError::OutOfPages { needed: 1, free: 0 })?;
            copy = Some([std::mem::replace(last, own), own]);
        }
        let unwritten = unwritten.of_prefix(prefix, copy.is_some());
        Ok((self.insert(Sequence { pages, length: prefix, life: Life::default(), unwritten }), copy))
    }

    /// Finds pages for more tokens, but takes none.
    pub fn plan(&self, batch: &[(SequenceId, usize)]) -> Result<Vec<Growth>, CacheError> {
        let (mut seen, mut needed) = (HashSet::new(), 0usize);
        let mut growths = Vec::new();
        for &(sequence, tokens) in batch {
            let held = self.get(sequence)?;
            let length = held.length.saturating_add(tokens);
            if !seen.insert(sequence) {
                return Err(CacheError::RepeatedSequence { sequence });
            }
            if length > self.max_length {
                return Err(CacheError::TooLong { sequence, length, limit: self.max_length });
            }
            let more = length.div_ceil(self.size) - held.pages.len();
            let pages = held.pages.iter().chain(self.free.iter().rev().skip(needed).take(more)).copied().collect();
            let mut unwritten = held.unwritten.clone();
            unwritten.prune(self.layers);
            growths.push(Growth { sequence, life: held.life.clone(), unwritten, pages, tokens: held.length..length });
            needed = needed.saturating_add(more);
        }
        if needed > self.free.len() {
            Err(CacheError::OutOfPages { needed, free: self.free.len() })
        } else {
            Ok(growths)
        }
    }

    /// Takes the pages that [`Self::plan`] has just found, for tokens whose `writes` are yet to come.
    pub fn commit(&mut self, growths: Vec<Growth>, writes: &Writes) {
        for Growth { sequence, pages, tokens, mut unwritten, .. } in growths {
            let held = self.sequences.get_mut(&sequence).expect("it was there for the plan");
            for &page in &pages[held.pages.len()..] {
                assert_eq!(self.free.pop(), Some(page), "pages are taken in the order in which they were planned");
                self.owners[page] = 1;
            }
            if !tokens.is_empty() {
                unwritten.push(tokens.start, writes.clone());
            }
            (held.pages, held.length, held.unwritten) = (pages, tokens.end, unwritten);
        }
    }
}
