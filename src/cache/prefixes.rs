//! The prefixes that the sequences of a batch share, and the tensors through which a call reads each of them once.

use super::{
    growth::Growth,
    tables::{Room, Tables, block_table, padded},
};
use crate::{AttentionError, overwrite, placement::Shared};
use burn::tensor::{Device, Int, Tensor};
use burn_flash_attention_kernels::{MOST_SHARING_QUERIES, Prefixes, ScheduleCache, Sequences};
use std::{cmp::Reverse, mem, sync::Arc};

/// The first pages of several sequences.
#[derive(Debug)]
pub(super) struct Prefix {
    pages: usize,
    /// Their places in the batch.
    members: Vec<usize>,
}

impl Prefix {
    /// The reads of a page that it saves.
    pub fn saving(&self) -> usize {
        (self.members.len() - 1) * self.pages
    }
}

/// How many first pages two sequences share. Whoever writes to a shared page copies it and all after it, so sequences
/// never meet again once they have parted.
fn common_pages(a: &[usize], b: &[usize]) -> usize {
    let (mut shared, mut end) = (0, a.len().min(b.len()));
    while shared < end {
        let middle = shared.midpoint(end);
        if a[middle] == b[middle] { shared = middle + 1 } else { end = middle }
    }
    shared
}

/// Neighbours in the order of their pages, which all share at least so many, and the best prefixes for parts of them.
struct Run {
    first: usize,
    pages: usize,
    parts: Vec<Prefix>,
}

/// At most one prefix for each sequence, such that they save the most. The best comes first.
///
/// Prefixes may nest, as those of each prompt's samples do in a system prompt. Sorted by their pages, sequences are the
/// leaves of that tree, and each branch takes either one prefix for all of it or the best of its own branches.
pub(super) fn find_prefixes(growths: &[Growth], page_size: usize) -> Vec<Prefix> {
    let earlier = |number: usize| &growths[number].grown.pages[..growths[number].tokens.start / page_size];
    let may_share = |&number: &usize| (1..=MOST_SHARING_QUERIES).contains(&growths[number].tokens.len());
    let mut order: Vec<usize> = (0..growths.len()).filter(may_share).collect();
    order.sort_by(|&a, &b| {
        let common = common_pages(earlier(a), earlier(b));
        earlier(a).get(common).cmp(&earlier(b).get(common))
    });
    let mut open = vec![Run { first: 0, pages: 0, parts: Vec::new() }];
    for last in 0..order.len() {
        let pages = order.get(last + 1).map_or(0, |&next| common_pages(earlier(order[last]), earlier(next)));
        let mut ended = Run { first: last, pages, parts: Vec::new() };
        while let Some(mut run) = open.pop_if(|run| run.pages > pages) {
            run.parts.append(&mut ended.parts);
            let whole = Prefix { pages: run.pages, members: order[run.first..=last].into() };
            let is_better = whole.saving() >= run.parts.iter().map(Prefix::saving).sum();
            ended = Run { first: run.first, pages, parts: if is_better { vec![whole] } else { run.parts } };
        }
        match open.last_mut().filter(|run| run.pages == pages) {
            Some(run) => run.parts.append(&mut ended.parts),
            None => open.push(ended),
        }
    }
    let mut prefixes = mem::take(&mut open[0].parts);
    prefixes.sort_by_key(|prefix| Reverse(prefix.saving()));
    prefixes
}

fn queries(growths: &[Growth], prefix: &Prefix) -> usize {
    prefix.members.iter().map(|&member| growths[member].tokens.len()).sum()
}

/// The prefixes as sequences of their own, and the batch's sequences without them.
#[derive(Debug)]
pub(super) struct PrefixTables {
    /// As in [`Prefixes`].
    rows: Tensor<1, Int>,
    offsets: Tensor<1, Int>,
    /// These two are those of the sequences, and then those of the prefixes.
    lengths: [Tensor<1, Int>; 2],
    pages: [Tensor<2, Int>; 2],
    schedules: [Arc<ScheduleCache>; 2],
}

impl PrefixTables {
    /// They have room for some more prefixes, but not for many: a plan takes them to share the queries evenly.
    pub fn new(growths: &[Growth], prefixes: &[Prefix], room: Room, device: &Device) -> Self {
        Self::upload(growths, prefixes, (2 * prefixes.len()).max(4).min(room.sequences / 2), room, device)
    }

    /// With room for `count` prefixes, which must be enough.
    fn upload(growths: &[Growth], prefixes: &[Prefix], count: usize, room: Room, device: &Device) -> Self {
        let (mut offsets, mut taken) = (vec![0], 0);
        // For each sequence, the pages of its prefix and the row of its first query.
        let mut shares = vec![(0, None); growths.len()];
        for prefix in prefixes {
            for &member in &prefix.members {
                shares[member] = (prefix.pages, Some(taken));
                taken += growths[member].tokens.len() as i32;
            }
            offsets.push(taken);
        }
        let each = || growths.iter().zip(&shares);
        let rows = each()
            .flat_map(|(own, (_, first))| (0..own.tokens.len() as i32).map(|nth| first.map_or(-1, |row| row + nth)));
        let own_lengths = each().map(|(own, (pages, _))| (own.tokens.end - pages * room.page_size) as i32);
        let shared_lengths = prefixes.iter().map(|prefix| (prefix.pages * room.page_size) as i32);
        let own_pages = each().map(|(own, &(pages, _))| &own.grown.pages[pages..]);
        let shared_pages = prefixes.iter().map(|prefix| &growths[prefix.members[0]].grown.pages[..prefix.pages]);
        Self {
            rows: padded(rows.collect(), room.tokens, -1, device),
            offsets: padded(offsets, count + 1, taken, device),
            lengths: [
                padded(own_lengths.collect(), room.sequences, 0, device),
                padded(shared_lengths.collect(), count, 0, device),
            ],
            pages: [
                block_table(own_pages, room.sequences, room, device),
                block_table(shared_pages, count, room, device),
            ],
            schedules: Default::default(),
        }
    }

    /// The prefixes that they have room for.
    pub fn count(&self) -> usize {
        self.lengths[1].dims()[0]
    }

    /// Writes those of another batch into their memory.
    pub fn refill(&self, growths: &[Growth], prefixes: &[Prefix], room: Room) -> Result<(), AttentionError> {
        let new = Self::upload(growths, prefixes, self.count(), room, &self.rows.device());
        let vectors = [(&self.rows, new.rows), (&self.offsets, new.offsets)].into_iter();
        vectors.chain(self.lengths.iter().zip(new.lengths)).try_for_each(|(old, new)| overwrite(old, new))?;
        self.pages.iter().zip(new.pages).try_for_each(|(old, new)| overwrite(old, new))
    }

    /// `tables` are the step's.
    pub fn shared(&self, tables: &Tables, growths: &[Growth], prefixes: &[Prefix]) -> Shared {
        let [rest, sequences] = [(&tables.offsets, 0), (&self.offsets, 1)].map(|(offsets, which)| Sequences::Cached {
            query_offsets: Some(offsets.clone().into_dispatch()),
            lengths: self.lengths[which].clone().into_dispatch(),
            table: Some(self.pages[which].clone().into_dispatch()),
        });
        Shared {
            prefixes: Prefixes { rows: self.rows.clone().into_dispatch(), sequences },
            count: self.count(),
            longest_queries: prefixes.iter().map(|prefix| queries(growths, prefix)).fold(0, usize::max),
            rest,
            schedules: self.schedules.clone(),
        }
    }
}
