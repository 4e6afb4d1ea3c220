//! What the host knows of one sequence in a cache.

use super::writes::Unwritten;
use std::{
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
};

/// A sequence in a [`KvCache`](super::KvCache). No two are ever equal, even in different caches.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(u64);

impl SequenceId {
    pub(super) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

impl fmt::Display for SequenceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sequence {}", self.0)
    }
}

/// Why the steps that hold a sequence are of no more use.
#[derive(Debug, Clone, Copy)]
pub(super) enum End {
    Freed,
    /// It has dropped tokens or pages.
    Changed,
}

/// Steps watch this, to know when the pages that they list may be another's.
#[derive(Debug, Clone, Default)]
pub(super) struct Life(Arc<OnceLock<End>>);

impl Life {
    pub fn end(&self, end: End) {
        self.0.get_or_init(|| end);
    }

    pub fn ended(&self) -> Option<End> {
        self.0.get().copied()
    }
}

#[derive(Debug, Clone, Default)]
pub(super) struct Sequence {
    /// From the one that holds position `oldest`.
    pub pages: Vec<usize>,
    /// The first position that a window has not given up.
    pub oldest: usize,
    pub length: usize,
    pub life: Life,
    pub unwritten: Unwritten,
}

impl Sequence {
    /// The position of the first row of its pages.
    pub fn first_key(&self, page_size: usize) -> usize {
        self.oldest - self.oldest % page_size
    }

    /// The row of the pools that holds a position.
    pub fn place(&self, position: usize, page_size: usize) -> usize {
        self.pages[(position - self.first_key(page_size)) / page_size] * page_size + position % page_size
    }

    /// How many of its pages the first `length` tokens take.
    pub fn pages_for(&self, length: usize, page_size: usize) -> usize {
        (length - self.first_key(page_size)).div_ceil(page_size)
    }
}
