//! The cells and block lists that a mask keeps.

use super::{
    classify::{Classified, classify},
    list::list_tiles,
    packed_list::list_packed_tiles,
    split_list::list_splits,
};
use crate::{
    geometry::{Job, Tiling},
    launch::{Binding, Built, DeviceTensor, Freshness, Memo, Version},
    rule::Depends,
    schedule::{BlockLists, BlockListsLaunch, MaskBits, Work},
};
use cubecl::ir::ElemType;

/// A mask that meets a new length at every call, as in decoding, forgets the oldest.
const SHAPES_KEPT: usize = 8;
/// Up to this length, tensor cores evaluate a cheap mask everywhere in less time than its tables take to build.
const MOST_UNLISTED_TOKENS: usize = 256;
/// Tiles that pack GQA get lists only if there are more keys than this, and the lists have at most so many entries.
const FEWEST_LISTED_KEYS: usize = 1024;
const MOST_SPLIT_ENTRIES: usize = 1 << 26;
/// A shape has one for forward, and up to two for backward.
const LISTS_KEPT: usize = 3 * SHAPES_KEPT;

/// Everything that a mask's tables depend on, apart from its rule.
#[derive(Debug, Clone, PartialEq)]
struct Key {
    matrices: [usize; 2],
    takes_bits: bool,
    /// Queries and keys.
    sizes: [usize; 2],
    position_offsets: Option<[usize; 2]>,
    /// A mask may compare floats.
    real: ElemType,
    /// Of the tensors that the mask reads, and of a pack's work list.
    versions: Vec<Version>,
}

/// Where tiles pack GQA: the batch entries, the query heads, the key heads, and the splits of a tile.
type Items = Option<[usize; 4]>;

/// A kernel's block lists, and the bits that go with them.
#[derive(Debug, Clone)]
struct Listed {
    lists: DeviceTensor,
    bits: Option<[DeviceTensor; 2]>,
}

impl Built for Listed {
    fn tensors(&self) -> impl Iterator<Item = &DeviceTensor> {
        [&self.lists].into_iter()
    }
}

/// The tile tables of one mask, by shape and tiling. It must never serve a second mask.
#[derive(Debug, Default)]
pub struct TableCache {
    /// A pack has none, and neither has a mask of the keys alone.
    cells: Memo<Key, Classified, SHAPES_KEPT>,
    lists: Memo<(Key, Tiling, Items), Listed, LISTS_KEPT>,
    freshness: Freshness,
}

impl TableCache {
    /// For a kernel that evaluates the mask in each step.
    pub(crate) fn no_lists(&self, Job { launcher, rule, .. }: Job<'_>) -> BlockListsLaunch {
        // A graph that records the call outdates the tables of other shapes too.
        if rule.keep.is_some() {
            self.freshness.may_keep(launcher);
        }
        BlockLists::absent(rule.keep.is_some())
    }

    /// The lists for the kernel that does `work` in steps of `tiling`, built now unless they are kept.
    pub(crate) fn lists(&self, job: Job<'_>, work: &Work, tiling: Tiling, takes_bits: bool) -> BlockListsLaunch {
        let (job, Job { launcher, problem, rule, .. }) = (job.without_gradients(), job);
        let is_worth_listing = || {
            let entries = work.items().saturating_mul(tiling.counts(problem).1 / work.splits);
            problem.keys > FEWEST_LISTED_KEYS && entries <= MOST_SPLIT_ENTRIES && rule.has_bounded_mask()
        };
        let is_short =
            takes_bits && problem.queries.max(problem.keys) <= MOST_UNLISTED_TOKENS && !rule.has_costly_mask();
        if rule.keep.is_none() || is_short || (tiling.packs_gqa() && !is_worth_listing()) {
            return self.no_lists(job);
        }
        let told_apart = |axis: Depends, size: usize| if rule.mask_depends().on(axis) { size } else { 1 };
        let matrices = [told_apart(Depends::BATCH, problem.batch), told_apart(Depends::HEAD, problem.heads)];
        let may_keep = self.freshness.may_keep(launcher) && work.schedule.iter().all(|schedule| schedule.is_kept);
        let key = may_keep.then(|| {
            let captures = rule.mask_captures().map(|capture| &job.inputs.captures[capture]);
            let read = captures.chain(work.schedule.iter().map(|schedule| &schedule.entries));
            let versions = read.map(DeviceTensor::version).collect();
            let (sizes, position_offsets) = ([problem.queries, problem.keys], problem.position_offsets);
            Key { matrices, takes_bits, sizes, position_offsets, real: problem.real(), versions }
        });
        let items = tiling.packs_gqa().then_some([problem.batch, problem.heads, problem.key_heads, work.splits]);
        let without_bits = |lists| Listed { lists, bits: None };
        let Listed { lists, bits } =
            self.lists.get(launcher, key.clone().map(|key| (key, tiling, items)), || match &work.schedule {
                _ if tiling.packs_gqa() => without_bits(list_splits(job, work, tiling, matrices[1] > 1)),
                Some(schedule) => without_bits(list_packed_tiles(job, schedule, matrices[1], tiling)),
                None if rule.masks_keys_alone() => without_bits(list_tiles(job, matrices, None, tiling)),
                None => {
                    let Classified { classes, bits } =
                        self.cells.get(launcher, key, || classify(job, matrices, takes_bits));
                    Listed { lists: list_tiles(job, matrices, Some(&classes), tiling), bits }
                }
            });
        launcher.address([&lists]);
        BlockLists::bind(Binding::read(&lists), &lists, MaskBits::bind(bits.as_ref()))
    }
}
