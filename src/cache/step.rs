//! One batch's view of a cache.

use super::{
    CacheError, CachedKeys, SequenceId,
    growth::Growth,
    pools::Pools,
    prefixes::{PrefixTables, find_prefixes},
    sequence::{End, Life},
    tables::{Room, Tables},
    writes::{Writer, Writes},
};
use crate::{
    AttentionError,
    placement::{Fp8Rows, Placement},
};
use burn::tensor::{DType, Device, Int, Tensor};
use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

/// What the host knows of a batch.
#[derive(Debug)]
struct Batch {
    members: Vec<(SequenceId, Life)>,
    tokens: usize,
    /// The most queries and the most keys of a sequence that has queries.
    longest: [Option<usize>; 2],
    /// The fewest keys of any sequence.
    shortest: Option<usize>,
    /// One more than the highest page number.
    pages: usize,
    /// Of its own tokens.
    writes: Writes,
    _writer: Writer,
    /// Those of the sequences' earlier tokens that some layer lacked, and whether the sequence has new tokens.
    earlier: Vec<(SequenceId, Writes, bool)>,
}

impl Batch {
    /// `recorded` are the layers that a graph will write.
    fn of(growths: &[Growth], recorded: BTreeSet<usize>) -> Self {
        let growing = || growths.iter().filter(|growth| !growth.tokens.is_empty());
        let earlier = growths.iter().flat_map(|Growth { sequence, grown, tokens, .. }| {
            grown.unwritten.iter().map(|writes| (*sequence, writes.clone(), !tokens.is_empty()))
        });
        let (writes, _writer) = Writes::new(recorded);
        Self {
            members: growths.iter().map(|growth| (growth.sequence, growth.grown.life.clone())).collect(),
            tokens: growths.iter().map(|growth| growth.tokens.len()).sum(),
            longest: [growing().map(|own| own.tokens.len()).max(), growing().map(|own| own.tokens.end).max()],
            shortest: growths.iter().map(|growth| growth.tokens.end).min(),
            pages: growths.iter().flat_map(|growth| &growth.grown.pages).max().map_or(0, |page| page + 1),
            writes,
            _writer,
            earlier: earlier.collect(),
        }
    }

    /// A sequence whose pages may be another's by now.
    fn ended(&self) -> Option<(SequenceId, End)> {
        self.members.iter().find_map(|(sequence, life)| Some((*sequence, life.ended()?)))
    }
}

#[derive(Debug)]
struct State {
    tables: Tables,
    /// From the first batch on that was worth them. A graph may read them ever after.
    prefixes: Option<PrefixTables>,
    placement: Placement,
    batch: Batch,
    /// The layers that it has written while a graph was being captured. A replay writes them unseen.
    recorded: BTreeSet<usize>,
}

impl State {
    /// Finds the prefixes that a batch shares, and has calls read them apart if that is worth it.
    fn share(&mut self, device: &Device, growths: &[Growth], room: Room) -> Result<(), AttentionError> {
        let mut prefixes = if room.window.is_none() { find_prefixes(growths, room.page_size) } else { Vec::new() };
        // The members of those that find no room read their own.
        prefixes.truncate(self.prefixes.as_ref().map_or(usize::MAX, PrefixTables::count));
        let is_worth =
            prefixes.iter().map(|prefix| prefix.saving() * room.page_size).sum::<usize>() >= room.least_saving;
        match &self.prefixes {
            Some(tables) => tables.refill(growths, &prefixes, room)?,
            None if is_worth => self.prefixes = Some(PrefixTables::new(growths, &prefixes, room, device)),
            None => (),
        }
        let tables = self.prefixes.as_ref().filter(|_| is_worth);
        self.placement.shared = tables.map(|tables| tables.shared(&self.tables, growths, &prefixes).into());
        Ok(())
    }
}

/// The tokens that a batch adds to a [`KvCache`](super::KvCache), and the pages that they have been given.
///
/// Nothing here touches the host's bookkeeping or reads from the device, so all of it can be repeated and
/// captured in a graph. Clones are the same step.
#[derive(Debug, Clone)]
#[must_use = "the reserved tokens hold nothing until they are written"]
pub struct Step {
    pub(super) pools: Arc<Pools>,
    pub(super) room: Room,
    state: Arc<Mutex<State>>,
}

impl Step {
    pub(super) fn new(pools: Arc<Pools>, growths: &[Growth], room: Room) -> Self {
        let tables = Tables::upload(growths, room, &pools.device);
        let (placement, batch) = (tables.placement(room), Batch::of(growths, BTreeSet::new()));
        let mut state = State { tables, prefixes: None, placement, batch, recorded: BTreeSet::new() };
        state.share(&pools.device, growths, room).expect("there is nothing to overwrite");
        Self { pools, room, state: Arc::new(Mutex::new(state)) }
    }

    /// Makes this the step of another batch, in the same memory.
    pub(super) fn refill(&self, growths: &[Growth]) -> Result<(), CacheError> {
        let new = Tables::upload(growths, self.room, &self.pools.device);
        let mut state = self.state();
        if self.pools.shares_memory() {
            state.tables.overwrite(new)?;
        } else {
            (state.placement, state.tables) = (new.placement(self.room), new);
        }
        state.share(&self.pools.device, growths, self.room)?;
        state.batch = Batch::of(growths, state.recorded.clone());
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.pools.take_over();
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn live_state(&self) -> Result<MutexGuard<'_, State>, CacheError> {
        let state = self.state();
        match state.batch.ended() {
            Some((sequence, End::Freed)) => Err(CacheError::UnknownSequence { sequence }),
            Some((sequence, End::Changed)) => Err(AttentionError::OutdatedStep { sequence }.into()),
            None => Ok(state),
        }
    }

    /// Where the sequences lie now, for a call with the step's own `queries`, or with others if that is `None`.
    pub(super) fn placement(&self, queries: Option<usize>) -> Result<Placement, AttentionError> {
        let State { placement, batch, .. } = &*self.state();
        match batch.ended() {
            Some((sequence, End::Freed)) => return Err(AttentionError::FreedSequence { sequence }),
            Some((sequence, End::Changed)) => return Err(AttentionError::OutdatedStep { sequence }),
            None if queries.is_none() && self.room.window.is_some() => {
                return Err(AttentionError::OtherQueriesInWindow);
            }
            None => (),
        }
        // A refilled step's spare tokens may be left out.
        match queries.filter(|queries| !(batch.tokens..=self.room.tokens).contains(queries)) {
            Some(found) => Err(AttentionError::StepTokens { found, expected: self.room.tokens }),
            None if queries.is_some() => Ok(Placement { longest: batch.longest, ..placement.clone() }),
            // Only the device knows which sequences have queries, but none has fewer keys than this.
            None => Ok(Placement { longest: [None, batch.shortest], ..placement.clone() }),
        }
    }

    /// The keys and values of `layer` as they are now. The layer exists. A sequence with no new token is read
    /// only by `other_queries` than the step's own.
    pub(super) fn written_pools(
        &self,
        layer: usize,
        other_queries: bool,
    ) -> Result<([Tensor<4>; 2], Option<Fp8Rows>), AttentionError> {
        let State { batch, .. } = &*self.state();
        if batch.tokens > 0 && !batch.writes.layers().contains(&layer) {
            return Err(AttentionError::UnwrittenLayer { layer });
        }
        let mut read = batch.earlier.iter().filter(|&&(.., is_growing)| is_growing || other_queries);
        match read.find(|(_, writes, _)| !writes.layers().contains(&layer)) {
            Some(&(sequence, ..)) => Err(AttentionError::UnwrittenTokens { sequence, layer }),
            None => Ok(self.pools.read(layer)),
        }
    }

    /// Whether the step's page numbers mean the same in a user's pool of this shape.
    pub(super) fn check_pool(&self, shape: [usize; 4]) -> Result<(), AttentionError> {
        let (pages, page_size) = (self.state().batch.pages, self.room.page_size);
        match shape[0] >= pages && shape[2] == page_size {
            true => Ok(()),
            false => Err(AttentionError::StepPool { shape: shape.into(), pages, page_size }),
        }
    }

    pub(super) fn writes(&self) -> Writes {
        self.state.lock().unwrap_or_else(PoisonError::into_inner).batch.writes.clone()
    }

    pub(crate) fn values_in_keys(&self) -> Option<usize> {
        self.pools.values_in_keys
    }

    /// Whether the cache has a pool for the keys and one for the values, which hold them as they are written.
    #[cfg(feature = "cubecl")]
    pub(crate) fn has_plain_pools(&self) -> bool {
        self.pools.values_in_keys.is_none() && !self.pools.is_fp8
    }

    /// Where the cache is, and in what type.
    pub(crate) fn storage(&self) -> (&Device, DType) {
        (&self.pools.device, self.pools.dtype)
    }

    /// Each token's position in its sequence, `[tokens]`, as rotary or learned positions need it. Outside a graph, ask
    /// again after each refill: only on a CubeCL device does the earlier tensor follow.
    pub fn positions(&self) -> Tensor<1, Int> {
        self.state().tables.positions.clone()
    }

    /// Writes the tokens' keys, `[tokens, Hkv, D]`, and values, `[tokens, Hkv, Dv]`, into the pages of a layer,
    /// in place. The tokens are packed in the order of the batch.
    ///
    /// If the cache has its [values in its keys](super::KvCacheConfig::values_in_keys), a key whose first channels differ
    /// from its value is stored as NaN.
    pub fn write(&self, layer: usize, k: Tensor<3>, v: Tensor<3>) -> Result<(), CacheError> {
        self.write_pools(layer, k, Some(v))
    }

    /// As [`write`](Self::write), for a cache that has its [values in its keys](super::KvCacheConfig::values_in_keys).
    pub fn write_keys(&self, layer: usize, k: Tensor<3>) -> Result<(), CacheError> {
        self.write_pools(layer, k, None)
    }

    fn write_pools(&self, layer: usize, k: Tensor<3>, v: Option<Tensor<3>>) -> Result<(), CacheError> {
        self.writing(layer, |places| self.pools.write(layer, k, v, places))
    }

    /// As [`write`](Self::write), for a launch that stores keys and values of these `shapes` into the pools itself.
    #[cfg(feature = "cubecl")]
    pub(crate) fn write_with<T>(
        &self,
        layer: usize,
        shapes: [[usize; 3]; 2],
        store: impl FnOnce(&mut Vec<Tensor<4>>, Tensor<1, Int>) -> T,
    ) -> Result<T, CacheError> {
        self.writing(layer, |places| {
            let mut pools = self.pools.layer(layer)?;
            self.pools.check_forms(&pools, shapes.map(|shape| (self.pools.dtype, shape)), &places)?;
            Ok(store(&mut pools, places))
        })
    }

    /// Records that `write` has put the tokens in their places in `layer`.
    fn writing<T>(
        &self,
        layer: usize,
        write: impl FnOnce(Tensor<1, Int>) -> Result<T, CacheError>,
    ) -> Result<T, CacheError> {
        let mut state = self.live_state()?;
        let result = write(state.tables.places.clone())?;
        state.batch.writes.layers().insert(layer);
        if self.pools.is_capturing() {
            state.recorded.insert(layer);
        }
        Ok(result)
    }

    /// All keys of the batch's sequences in a layer, for a query for each token, packed as the tokens are.
    ///
    /// They follow the step: a call reads what the layer holds by then, for the batch that the step has by then. It is
    /// refused before the layer's [`write`](Self::write), and after one of the sequences has been freed or truncated.
    pub fn keys(&self, layer: usize) -> Result<CachedKeys, CacheError> {
        drop((self.live_state()?, self.pools.layer(layer)?));
        Ok(CachedKeys::of_step(self.clone(), layer))
    }
}
