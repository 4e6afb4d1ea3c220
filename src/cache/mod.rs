//! Keys and values that are kept from one call to the next.

mod config;
mod error;
mod growth;
mod keys;
mod pages;
mod pools;
mod prefixes;
mod sequence;
mod step;
mod tables;
mod writes;

pub use config::KvCacheConfig;
pub use error::CacheError;
pub use keys::CachedKeys;
pub use sequence::SequenceId;
pub use step::Step;

use crate::AttentionError;
use growth::Reservation;
use pages::Pages;
use pools::Pools;
use std::{collections::HashSet, sync::Arc};
use tables::Room;

/// A paged cache of keys and values for all layers of a model. It appends in place.
///
/// A step has two halves. [`reserve`](Self::reserve) runs on the host, hands out pages, and can fail. The
/// [`Step`] that it returns writes and reads on the device, and is safe to repeat.
///
/// ```
/// # use burn::tensor::{Device, Distribution, Tensor};
/// # use burn_flash_attention::{Attention, KvCacheConfig, Mask};
/// # let device = Device::flex();
/// # let random = |shape: [usize; 3]| Tensor::<3>::random(shape, Distribution::Default, &device);
/// let mut cache = KvCacheConfig::new(1, 2, 32, 64).init(&device)?; // layers, key heads, head size, pages
/// let attn = Attention::new().mask(Mask::causal());
/// let (first, second) = (cache.open(), cache.open());
///
/// // Two prompts, and then a token for each.
/// for batch in [[(first, 20), (second, 7)], [(first, 1), (second, 1)]] {
///     let step = cache.reserve(&batch)?;
///     let tokens = batch[0].1 + batch[1].1;
///     step.write(0, random([tokens, 2, 32]), random([tokens, 2, 32]))?;
///     let out = attn.forward_cached(random([tokens, 8, 32]), &step.keys(0)?);
///     assert_eq!(out.dims(), [tokens, 8, 32]);
/// }
/// cache.free(first)?;
/// # Ok::<(), burn_flash_attention::CacheError>(())
/// ```
#[derive(Debug)]
pub struct KvCache {
    pools: Arc<Pools>,
    pages: Pages,
    window: Option<usize>,
    table_width: usize,
    /// As in [`Room`].
    least_saving: usize,
    /// The sequences that were started while a graph was being captured.
    captured: HashSet<SequenceId>,
}

impl KvCache {
    /// Starts a sequence with no tokens.
    pub fn open(&mut self) -> SequenceId {
        let sequence = self.pages.open();
        self.started(sequence)
    }

    /// Starts a sequence with the first `prefix` tokens of another, which must have been written by now. The
    /// two share the prefix's whole pages. A page in which it ends is copied.
    pub fn fork(&mut self, sequence: SequenceId, prefix: usize) -> Result<SequenceId, CacheError> {
        let (fork, moves) = self.pages.fork(sequence, prefix)?;
        self.pools.copy_rows(&moves);
        Ok(self.started(fork))
    }

    /// Drops a sequence's tokens from `length` on, as after rejected speculation. It needs no free page and launches
    /// nothing. If the sequence then ends in a page that a fork shares, its next tokens take a page more, for a copy.
    ///
    /// If any token is dropped, the steps that hold the sequence are outdated, as after [`free`](Self::free).
    pub fn truncate(&mut self, sequence: SequenceId, length: usize) -> Result<(), CacheError> {
        self.keep_branch(sequence, length, &[])
    }

    /// As [`truncate`](Self::truncate) to `prefix`, but it also keeps the accepted branch of a tree of drafts, in all layers.
    /// `nodes` are the rows of that branch, counted from `prefix` and rising. They move up to follow the prefix.
    ///
    /// Keys move as they are, so rotate each draft by its depth when you write it. A page that a fork shares is copied
    /// before it is written to, which can be `OutOfPages`.
    pub fn keep_branch(&mut self, sequence: SequenceId, prefix: usize, nodes: &[usize]) -> Result<(), CacheError> {
        self.check_capture(sequence)?;
        let moves = self.pages.keep(sequence, prefix, nodes)?;
        self.pools.copy_rows(&moves);
        Ok(())
    }

    /// Ends a sequence, and frees those of its pages that no other shares. Steps that hold it, and their
    /// keys, refuse to write or read from then on, but a captured graph cannot: refill its step before the next replay.
    pub fn free(&mut self, sequence: SequenceId) -> Result<(), CacheError> {
        self.captured.remove(&sequence);
        self.pages.release(sequence)
    }

    /// The tokens that have been reserved for a sequence.
    pub fn length(&self, sequence: SequenceId) -> Result<usize, CacheError> {
        Ok(self.pages.get(sequence)?.length)
    }

    /// The pages that no sequence has.
    pub fn free_pages(&self) -> usize {
        self.pages.free.len()
    }

    /// Lengthens each sequence of `batch` by its number of tokens: all of them, or on an error none.
    ///
    /// With a window, write and read each step before you reserve the next: one whose pages have returned is outdated.
    pub fn reserve(&mut self, batch: &[(SequenceId, usize)]) -> Result<Step, CacheError> {
        Ok(self.start(self.plan(batch)?))
    }

    /// As [`reserve`](Self::reserve) in each cache, and on an error in none. A model that mixes windowed and full layers
    /// has a cache for either kind.
    pub fn reserve_all<const N: usize>(
        batches: [(&mut Self, &[(SequenceId, usize)]); N],
    ) -> Result<[Step; N], CacheError> {
        let planned = batches.map(|(cache, batch)| cache.plan(batch).map(|reservation| (cache, reservation)));
        if let Some(Err(error)) = planned.iter().find(|plan| plan.is_err()) {
            return Err(error.clone());
        }
        Ok(planned.map(|plan| plan.map(|(cache, reservation)| cache.start(reservation)).expect("none has failed")))
    }

    /// As [`reserve`](Self::reserve), into the memory of an earlier step, so that a graph that was captured
    /// with that step replays for this batch.
    ///
    /// The batch may have fewer sequences and tokens than the step first had. The step still takes as many
    /// tokens; it ignores the spare ones, and their outputs are zeros.
    pub fn reserve_into(&mut self, step: &Step, batch: &[(SequenceId, usize)]) -> Result<(), CacheError> {
        Self::reserve_all_into([(self, step, batch)])
    }

    /// As [`reserve_into`](Self::reserve_into) in each cache, and on an error in none.
    #[allow(clippy::type_complexity)] // the arguments of `reserve_into`, which an alias would hide
    pub fn reserve_all_into<const N: usize>(
        batches: [(&mut Self, &Step, &[(SequenceId, usize)]); N],
    ) -> Result<(), CacheError> {
        let planned = batches.iter().map(|(cache, step, batch)| cache.plan_into(step, batch));
        for (reservation, (cache, step, _)) in planned.collect::<Result<Vec<_>, _>>()?.into_iter().zip(batches) {
            step.refill(&reservation.growths)?;
            cache.commit(reservation, step);
        }
        Ok(())
    }

    /// For this crate's tests: later steps read shared prefixes apart however little that saves.
    #[doc(hidden)]
    pub fn share_any_prefix(&mut self) {
        self.least_saving = 1;
    }

    fn started(&mut self, sequence: SequenceId) -> SequenceId {
        self.captured.extend(self.pools.is_capturing().then_some(sequence));
        sequence
    }

    /// A capture runs its closure several times, and a replay never. So it may change only the sequences that it starts.
    fn check_capture(&self, sequence: SequenceId) -> Result<(), CacheError> {
        match self.pools.is_capturing() && !self.captured.contains(&sequence) {
            true => Err(CacheError::ChangedInCapture { sequence }),
            false => Ok(()),
        }
    }

    fn plan(&self, batch: &[(SequenceId, usize)]) -> Result<Reservation, CacheError> {
        let reservation = self.pages.plan(batch)?;
        let mut growing = batch.iter().filter(|&&(_, tokens)| tokens > 0);
        growing.try_for_each(|&(sequence, _)| self.check_capture(sequence)).map(|()| reservation)
    }

    fn plan_into(&self, step: &Step, batch: &[(SequenceId, usize)]) -> Result<Reservation, CacheError> {
        if !Arc::ptr_eq(&step.pools, &self.pools) {
            return Err(CacheError::ForeignStep);
        }
        // The refill would refuse too, but by then another cache might have grown.
        if self.pools.is_capturing() {
            let reason = "a graph is being captured; refill its step between the replays".into();
            return Err(AttentionError::CannotOverwrite { reason }.into());
        }
        let reservation = self.pages.plan(batch)?;
        let sizes =
            [("sequences", batch.len(), step.room.sequences), ("tokens", reservation.tokens(), step.room.tokens)];
        match sizes.into_iter().find(|(_, found, room)| found > room) {
            Some((what, found, room)) => Err(CacheError::StepTooSmall { what, found, room }),
            None => Ok(reservation),
        }
    }

    fn start(&mut self, reservation: Reservation) -> Step {
        let room = Room {
            sequences: reservation.growths.len(),
            tokens: reservation.tokens(),
            pages: self.table_width,
            page_size: self.pages.size,
            window: self.window,
            least_saving: self.least_saving,
        };
        let step = Step::new(self.pools.clone(), &reservation.growths, room);
        self.commit(reservation, &step);
        step
    }

    fn commit(&mut self, reservation: Reservation, step: &Step) {
        let moves = self.pages.commit(reservation, &step.writes());
        self.pools.copy_rows(&moves);
    }
}
