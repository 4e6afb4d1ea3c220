//! The cells and block lists that a mask keeps.

use super::{classify::classify, list::list_tiles, packed_list::list_packed_tiles};
use crate::{
    geometry::{Job, Tiling},
    launch::{Binding, DeviceTensor, Freshness, Memo, Version},
    rule::Depends,
    schedule::{BlockLists, BlockListsLaunch, Counters, Work},
};
use cubecl::ir::ElemType;

/// A mask that meets a new length at every call, as in decoding, forgets the oldest.
const SHAPES_KEPT: usize = 8;
/// A shape has one for forward, and up to two for backward.
const LISTS_KEPT: usize = 3 * SHAPES_KEPT;

/// Everything that a mask's tables depend on, apart from its rule.
#[derive(Debug, Clone, PartialEq)]
struct Key {
    matrices: [usize; 2],
    /// Queries and keys.
    sizes: [usize; 2],
    position_offsets: Option<[usize; 2]>,
    /// A mask may compare floats.
    real: ElemType,
    /// Of the tensors that the mask reads, and of a pack's work list.
    versions: Vec<Version>,
}

/// The tile tables of one mask, by shape and tiling. It must never serve a second mask.
#[derive(Debug, Default)]
pub struct TableCache {
    /// A pack has none.
    cells: Memo<Key, DeviceTensor, SHAPES_KEPT>,
    lists: Memo<(Key, Tiling), DeviceTensor, LISTS_KEPT>,
    freshness: Freshness,
    /// For the persistent kernels, whose tiles the mask leaves uneven.
    pub(crate) counters: Counters,
}

impl TableCache {
    /// The lists for the kernel that does `work`, built now unless they are kept.
    pub(crate) fn lists(&self, job: Job<'_>, work: &Work) -> BlockListsLaunch {
        let (job, Job { launcher, problem, rule, .. }) = (job.without_gradients(), job);
        if rule.keep.is_none() || problem.is_cached() {
            return BlockLists::absent(rule.keep.is_some());
        }
        let told_apart = |axis: Depends, size: usize| if rule.mask_depends().on(axis) { size } else { 1 };
        let matrices = [told_apart(Depends::BATCH, problem.batch), told_apart(Depends::HEAD, problem.heads)];
        let may_keep = self.freshness.may_keep(launcher) && work.schedule.iter().all(|schedule| schedule.is_kept);
        let key = may_keep.then(|| {
            let captures = rule.mask_captures().map(|capture| &job.inputs.captures[capture]);
            let read = captures.chain(work.schedule.iter().map(|schedule| &schedule.entries));
            let versions = read.map(DeviceTensor::version).collect();
            let (sizes, position_offsets) = ([problem.queries, problem.keys], problem.position_offsets);
            Key { matrices, sizes, position_offsets, real: problem.real(), versions }
        });
        let lists = self.lists.get(launcher, key.clone().zip(Some(work.tiling)), || match &work.schedule {
            Some(schedule) => list_packed_tiles(job, schedule, matrices[1], work.tiling),
            None => list_tiles(job, &self.cells.get(launcher, key, || classify(job, matrices)), work.tiling),
        });
        launcher.address([&lists]);
        BlockLists::bind(Binding::read(&lists), &lists)
    }
}
