//! The sizes, the band and the rule of a call, as a kernel argument.

use super::segment::{KeySource, Segment};
use crate::rule::{Maths, RuleArgs, Site};
use cubecl::prelude::*;

/// A call, as every kernel sees it.
#[derive(CubeType, CubeLaunch)]
pub struct KernelParams {
    pub batch: i32,
    pub heads: i32,
    /// Query heads for each key head.
    pub group: i32,
    pub queries: i32,
    pub keys: i32,
    /// The band. A dense call has its bounds on `key - query` here, and others have it as it is.
    pub lowest: i32,
    pub highest: i32,
    pub ceiling: i32,
    pub scale: InputScalar,
    pub survivor_scale: InputScalar,
    /// In a sequence of at most so many keys, no score has a gradient: 1 or 0.
    pub lone_keys: i32,
    pub rule: RuleArgs,
    #[cube(comptime)]
    pub source: KeySource,
    /// Each tile of keys must start at a multiple of its size.
    #[cube(comptime)]
    pub aligns_keys: bool,
}

#[cube]
impl KernelParams {
    /// A whole batch entry as a sequence.
    pub fn dense(&self, batch: i32) -> Segment {
        Segment {
            number: batch,
            batch,
            first_query: 0i32,
            queries: self.queries,
            first_key: 0i32,
            keys: self.keys,
            lowest: self.lowest,
            highest: self.highest,
            source: comptime!(KeySource::Dense),
        }
    }

    /// A sequence of a pack or a cache. `queries` and `keys` each hold a first row and a count.
    pub fn varlen(&self, number: i32, queries: (i32, i32), keys: (i32, i32)) -> Segment {
        let offset = keys.1 - queries.1;
        Segment {
            number,
            batch: 0i32,
            first_query: queries.0,
            queries: queries.1,
            first_key: keys.0,
            keys: keys.1,
            lowest: self.lowest + offset,
            highest: min(self.highest + offset, self.ceiling),
            source: comptime!(self.source),
        }
    }

    /// The rule, for one query head of one sequence.
    pub fn site<M: Maths>(&self, segment: Segment, head: i32) -> Site {
        let origin = (segment.first_query, segment.first_key);
        Site::new::<M>(&self.rule, segment.number, head, segment.keys - segment.queries, origin)
    }

    /// The head of the columns that belong to query head `head`.
    pub fn column_head(&self, head: i32, #[comptime] transposed: bool) -> i32 {
        if transposed { head } else { (head as u32 / self.group as u32) as i32 }
    }

    /// Where the entry of a sequence's query lies in a contiguous `[batch, heads, queries]` tensor.
    pub fn row_index(&self, segment: Segment, head: i32, query: i32) -> usize {
        let matrix = segment.batch as usize * self.heads as usize + head as usize;
        matrix * self.queries as usize + (segment.first_query + query) as usize
    }
}
