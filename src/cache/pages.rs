//! Which sequence has which pages, and how a sequence starts, shrinks and ends. This is all on the host.

use super::{
    CacheError, KvCacheConfig, SequenceId,
    sequence::{End, Life, Sequence},
};
use std::collections::HashMap;

/// Rows of the pools to copy, each from the first place to the second. All are read before any is written.
pub(super) type Moves = Vec<[usize; 2]>;

#[derive(Debug)]
pub(super) struct Pages {
    pub size: usize,
    pub max_length: usize,
    pub layers: usize,
    /// The last keys that a query may see.
    pub window: usize,
    pub slack: usize,
    /// The last is handed out first.
    pub free: Vec<usize>,
    /// How many sequences have each page. Only a page with one owner is ever added to.
    pub owners: Vec<usize>,
    pub sequences: HashMap<SequenceId, Sequence>,
}

impl Pages {
    pub fn new(config: &KvCacheConfig, max_length: usize) -> Self {
        Self {
            size: config.page_size,
            max_length,
            layers: config.layers,
            window: config.window.unwrap_or(usize::MAX),
            slack: config.window_slack.unwrap_or(0),
            free: (0..config.pages).rev().collect(),
            owners: vec![0; config.pages],
            sequences: HashMap::new(),
        }
    }

    pub fn get(&self, sequence: SequenceId) -> Result<&Sequence, CacheError> {
        self.sequences.get(&sequence).ok_or(CacheError::UnknownSequence { sequence })
    }

    /// The first position that the query at `position` may see.
    pub fn first_seen(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window)
    }

    pub fn open(&mut self) -> SequenceId {
        let id = SequenceId::new();
        self.sequences.insert(id, Sequence::default());
        id
    }

    pub fn take(&mut self) -> usize {
        let page = self.free.pop().expect("the free pages were counted");
        self.owners[page] = 1;
        page
    }

    pub fn give_up(&mut self, page: usize) {
        self.owners[page] -= 1;
        if self.owners[page] == 0 {
            self.free.push(page);
        }
    }

    pub fn release(&mut self, sequence: SequenceId) -> Result<(), CacheError> {
        let ended = self.sequences.remove(&sequence).ok_or(CacheError::UnknownSequence { sequence })?;
        ended.life.end(End::Freed);
        ended.pages.into_iter().for_each(|page| self.give_up(page));
        Ok(())
    }

    /// The first `length` tokens of a sequence, in its own pages, with a life of their own.
    fn prefix(&self, sequence: SequenceId, length: usize) -> Result<Sequence, CacheError> {
        let whole = self.get(sequence)?;
        if length > whole.length {
            return Err(CacheError::PrefixTooLong { sequence, length: whole.length, prefix: length });
        }
        if length == 0 {
            return Ok(Sequence::default());
        }
        self.check_window(sequence, length)?;
        let pages = whole.pages[..whole.pages_for(length, self.size)].to_vec();
        let unwritten = whole.unwritten.of_prefix(length);
        Ok(Sequence { pages, oldest: whole.oldest, length, life: Life::default(), unwritten })
    }

    fn check_window(&self, sequence: SequenceId, prefix: usize) -> Result<(), CacheError> {
        let oldest = self.get(sequence)?.oldest;
        match self.first_seen(prefix) < oldest {
            true => Err(CacheError::BeyondWindow { sequence, prefix, shortest: oldest + self.window - 1 }),
            false => Ok(()),
        }
    }

    /// The moves that take the rows before `position` in its page from one sequence's pages to another's.
    pub fn copy_of_last_page(&self, [from, to]: [&Sequence; 2], position: usize) -> Moves {
        let rows = position - position % self.size..position;
        rows.map(|row| [from, to].map(|sequence| sequence.place(row, self.size))).collect()
    }

    /// Shares the prefix's whole pages. Both sequences may add to a page that it ends in, so the new one gets its own.
    pub fn fork(&mut self, sequence: SequenceId, prefix: usize) -> Result<(SequenceId, Moves), CacheError> {
        let mut fork = self.prefix(sequence, prefix)?;
        let is_copied = !prefix.is_multiple_of(self.size);
        if is_copied && self.free.is_empty() {
            return Err(CacheError::OutOfPages { needed: 1, free: 0 });
        }
        fork.pages.truncate(fork.pages.len() - usize::from(is_copied));
        fork.pages.iter().for_each(|&page| self.owners[page] += 1);
        if is_copied {
            fork.pages.push(self.take());
            fork.unwritten.freeze();
        }
        let (id, moves) = (SequenceId::new(), self.copy_of_last_page([self.get(sequence)?, &fork], prefix));
        self.sequences.insert(id, fork);
        Ok((id, moves))
    }

    /// Keeps the first `prefix` tokens, and then the `nodes`, which count from there.
    pub fn keep(&mut self, sequence: SequenceId, prefix: usize, nodes: &[usize]) -> Result<Moves, CacheError> {
        let (old, size) = (self.get(sequence)?.clone(), self.size);
        let mut new = self.prefix(sequence, prefix)?;
        let drafts = old.length - prefix;
        if let Some(last) = nodes.last() {
            if *last >= drafts || !nodes.is_sorted_by(|a, b| a < b) {
                return Err(CacheError::InvalidBranch { sequence, drafts, nodes: nodes.into() });
            }
            self.check_window(sequence, prefix)?;
            new = self.prefix(sequence, prefix + nodes.len())?;
        }
        if new.length == old.length {
            return Ok(Moves::new());
        }

        // Nodes that lie where they belong write to no page. The others need pages that no fork shares.
        let moved = prefix + nodes.iter().enumerate().take_while(|&(row, &node)| row == node).count()..new.length;
        let written = if moved.is_empty() { 0 } else { new.pages.len() - (moved.start - new.first_key(size)) / size };
        let shared: Vec<usize> =
            (new.pages.len() - written..new.pages.len()).filter(|&slot| self.owners[new.pages[slot]] > 1).collect();
        let dropped = &old.pages[new.pages.len()..];
        let free = self.free.len() + dropped.iter().filter(|&&page| self.owners[page] == 1).count();
        if shared.len() > free {
            return Err(CacheError::OutOfPages { needed: shared.len(), free });
        }
        dropped.iter().for_each(|&page| self.give_up(page));
        for slot in shared {
            self.give_up(new.pages[slot]);
            new.pages[slot] = self.take();
        }

        let mut moves = Moves::new();
        if !moved.is_empty() {
            moves = self.copy_of_last_page([&old, &new], moved.start);
            moves
                .extend(moved.clone().map(|row| [old.place(prefix + nodes[row - prefix], size), new.place(row, size)]));
            moves.retain(|[from, to]| from != to);
            new.unwritten = old.unwritten.of_prefix(prefix + nodes[nodes.len() - 1] + 1).moved_to(moved.start);
        }
        old.life.end(End::Changed);
        self.sequences.insert(sequence, new);
        Ok(moves)
    }
}
