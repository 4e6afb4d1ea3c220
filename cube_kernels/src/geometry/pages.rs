//! Finding a key in a paged cache.

use super::{indices::Indices, job::Job, segment::RowRange};
use crate::{launch::View, problem::Sequences};
use cubecl::prelude::*;

/// A block table. Without one, a sequence's keys are the rows of one batch entry.
#[derive(CubeType, CubeLaunch)]
pub struct Pages {
    table: Indices,
    last_column: i32,
    last_page: i32,
    /// A page has two to this power rows.
    pub bits: u32,
    /// Of an FP8 cache, as in [`Inputs::scales`](crate::Inputs::scales).
    pub scales: View,
    /// Keys that lie behind the band are loaded as zeros.
    #[cube(comptime)]
    skips_unseen: bool,
}

impl Pages {
    pub fn bind(Job { inputs, problem, .. }: Job<'_>) -> PagesLaunch {
        match &inputs.sequences {
            Sequences::Cached { table: Some(table), .. } => PagesLaunch {
                table: Indices::bind(Some(table)),
                last_column: table.shape[1] as i32 - 1,
                last_page: i32::try_from(inputs.k.shape[0]).unwrap_or(i32::MAX) - 1,
                bits: inputs.k.shape[2].ilog2(),
                scales: inputs.scales.as_ref().map_or_else(View::absent, View::read),
                skips_unseen: problem.may_list_recycled_pages(),
            },
            _ => Self::absent(),
        }
    }

    pub fn absent() -> PagesLaunch {
        PagesLaunch::new(Indices::bind(None), 0, 0, 0, View::absent(), false)
    }
}

#[cube]
impl Pages {
    pub fn is_bound(&self) -> comptime_type!(bool) {
        self.table.is_bound()
    }

    pub fn is_fp8(&self) -> comptime_type!(bool) {
        self.scales.buffer.is_bound()
    }

    /// Whether to load the key that lies `offset` past the first of `keys`, as far as the band goes. One that no query sees
    /// must read as zeros if its page may hold NaN, which a weight of zero does not cancel.
    pub fn is_seen(&self, keys: RowRange, offset: i32) -> bool {
        if comptime!(self.skips_unseen) { keys.first + offset >= keys.first_seen } else { true.runtime() }
    }

    /// What the table says of a key, which may be any number.
    pub fn entry(&self, sequence: i32, key: i32) -> i32 {
        self.table.at(sequence, min((key as u32 >> self.bits) as i32, self.last_column))
    }

    /// The page and the row of a key that has this [`entry`](Self::entry). Whatever that is, they exist.
    pub fn within(&self, entry: i32, key: i32) -> (i32, i32) {
        (min(max(entry, 0i32), self.last_page), (key as u32 & ((1u32 << self.bits) - 1)) as i32)
    }

    /// The batch entry and the row of k and v that hold a key.
    pub fn locate(&self, sequence: i32, key: i32) -> (i32, i32) {
        let is_paged = self.is_bound();
        if comptime!(is_paged) { self.within(self.entry(sequence, key), key) } else { (sequence, key) }
    }
}
