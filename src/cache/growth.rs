//! Finding pages for a batch's new tokens. A plan changes nothing, so that a batch gets all its pages or none.

use super::{
    CacheError, SequenceId,
    pages::{Moves, Pages},
    sequence::{End, Life, Sequence},
    writes::Writes,
};
use std::{
    collections::{HashMap, HashSet},
    ops::Range,
};

pub(super) struct Growth {
    pub sequence: SequenceId,
    /// What it will be after the step. Its unwritten tokens are only the earlier ones.
    pub grown: Sequence,
    /// The positions of its new tokens.
    pub tokens: Range<usize>,
    /// Whether it gives up a page, which its earlier steps still list.
    has_changed: bool,
}

pub(super) struct Reservation {
    pub growths: Vec<Growth>,
    /// Each is one owner's. They are given up before any is taken.
    given_up: Vec<usize>,
    taken: Vec<usize>,
    moves: Moves,
}

impl Reservation {
    pub fn tokens(&self) -> usize {
        self.growths.iter().map(|growth| growth.tokens.len()).sum()
    }
}

/// The pages that a plan gives up so far.
struct Returns<'a> {
    owners: &'a [usize],
    changed_owners: HashMap<usize, usize>,
    given_up: Vec<usize>,
    freed: Vec<usize>,
}

impl Returns<'_> {
    fn owners(&mut self, page: usize) -> &mut usize {
        self.changed_owners.entry(page).or_insert(self.owners[page])
    }

    fn give_up(&mut self, page: usize) {
        self.given_up.push(page);
        *self.owners(page) -= 1;
        if *self.owners(page) == 0 {
            self.freed.push(page);
        }
    }
}

impl Pages {
    pub fn plan(&self, batch: &[(SequenceId, usize)]) -> Result<Reservation, CacheError> {
        let mut returns =
            Returns { owners: &self.owners, changed_owners: HashMap::new(), given_up: Vec::new(), freed: Vec::new() };
        let (mut seen, mut growths) = (HashSet::new(), Vec::new());
        for &(sequence, tokens) in batch {
            if !seen.insert(sequence) {
                return Err(CacheError::RepeatedSequence { sequence });
            }
            growths.push(self.slide(sequence, tokens, &mut returns)?);
        }
        // A truncated sequence may end in a page that a fork shares. It gets a copy to add to.
        let mut copied = HashSet::new();
        for Growth { sequence, grown, tokens, has_changed } in &mut growths {
            let adds_to_last = tokens.start < tokens.end && !tokens.start.is_multiple_of(self.size);
            if let Some(page) = grown.pages.pop_if(|page| adds_to_last && *returns.owners(*page) > 1) {
                returns.give_up(page);
                grown.unwritten.freeze();
                *has_changed = true;
                copied.insert(*sequence);
            }
        }

        let more = |Growth { grown, .. }: &Growth| grown.pages_for(grown.length, self.size) - grown.pages.len();
        let needed = growths.iter().map(more).fold(0, usize::saturating_add);
        let free = self.free.len() + returns.freed.len();
        if needed > free {
            return Err(CacheError::OutOfPages { needed, free });
        }
        let taken: Vec<usize> = self.free.iter().chain(&returns.freed).rev().take(needed).copied().collect();
        let (mut supply, mut moves) = (taken.iter().copied(), Moves::new());
        for growth in &mut growths {
            let more = more(growth);
            growth.grown.pages.extend(supply.by_ref().take(more));
            if growth.has_changed {
                growth.grown.life = Life::default();
            }
            if copied.contains(&growth.sequence) {
                moves.extend(self.copy_of_last_page([self.get(growth.sequence)?, &growth.grown], growth.tokens.start));
            }
        }
        Ok(Reservation { growths, given_up: returns.given_up, taken, moves })
    }

    /// A sequence at its new length, without the pages that its window leaves behind, and with no new ones yet.
    fn slide(&self, sequence: SequenceId, tokens: usize, returns: &mut Returns<'_>) -> Result<Growth, CacheError> {
        let held = self.get(sequence)?;
        let length = held.length.saturating_add(tokens);
        if length > self.max_length {
            return Err(CacheError::TooLong { sequence, length, limit: self.max_length });
        }
        let needed = if tokens == 0 { 0 } else { self.first_seen(held.length).saturating_sub(self.slack) };
        let mut grown = Sequence { length, oldest: held.oldest.max(needed), ..held.clone() };
        let behind = grown.oldest / self.size - held.oldest / self.size;
        grown.pages.drain(..behind).for_each(|page| returns.give_up(page));
        grown.unwritten.prune(self.layers);
        Ok(Growth { sequence, grown, tokens: held.length..length, has_changed: behind > 0 })
    }

    /// Does what [`Self::plan`] has just planned, for tokens whose `writes` are yet to come.
    pub fn commit(&mut self, Reservation { growths, given_up, taken, moves }: Reservation, writes: &Writes) -> Moves {
        given_up.into_iter().for_each(|page| self.give_up(page));
        for page in taken {
            assert_eq!(self.take(), page, "pages are taken in the order in which they were planned");
        }
        for Growth { sequence, mut grown, tokens, has_changed } in growths {
            if !tokens.is_empty() {
                grown.unwritten.push(tokens.start, writes.clone());
            }
            let earlier = self.sequences.insert(sequence, grown).expect("it was there for the plan");
            if has_changed {
                earlier.life.end(End::Changed);
            }
        }
        moves
    }
}
