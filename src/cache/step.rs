//! One batch's view of a cache.

use super::{
    CacheError, CachedKeys, SequenceId,
    pages::{Growth, Life},
    pools::Pools,
    writes::Writes,
};
use crate::{AttentionError, overwrite, placement::Placement};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_flash_attention_kernels::Sequences;
use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

/// The sizes of a step's tensors.
#[derive(Debug, Clone, Copy)]
pub(super) struct Room {
    pub sequences: usize,
    pub tokens: usize,
    /// In a row of the block table.
    pub pages: usize,
    pub page_size: usize,
}

#[derive(Debug)]
struct Tables {
    offsets: Tensor<1, Int>,
    lengths: Tensor<1, Int>,
    /// Of each token, the row of the pools that it is written to.
    places: Tensor<1, Int>,
    positions: Tensor<1, Int>,
    pages: Tensor<2, Int>,
}

impl Tables {
    /// Spare sequences are empty, and spare tokens belong to none.
    fn upload(growths: &[Growth], room: Room, device: &Device) -> Self {
        let (mut offsets, mut lengths, mut pages) = (vec![0], Vec::new(), vec![0; room.sequences * room.pages]);
        let (mut places, mut positions) = (Vec::new(), Vec::new());
        for (growth, row) in growths.iter().zip(pages.chunks_mut(room.pages)) {
            row.iter_mut().zip(&growth.pages).for_each(|(entry, &page)| *entry = page as i32);
            let place =
                |position: usize| growth.pages[position / room.page_size] * room.page_size + position % room.page_size;
            places.extend(growth.tokens.clone().map(|position| place(position) as i32));
            positions.extend(growth.tokens.clone().map(|position| position as i32));
            offsets.push(places.len() as i32);
            lengths.push(growth.tokens.end as i32);
        }
        let padded = |mut values: Vec<i32>, len: usize, spare: i32| {
            values.resize(len, spare);
            Tensor::from_data(TensorData::new(values, [len]), (device, DType::I32))
        };
        Self {
            offsets: padded(offsets, room.sequences + 1, places.len() as i32),
            lengths: padded(lengths, room.sequences, 0),
            places: padded(places, room.tokens, -1),
            positions: padded(positions, room.tokens, 0),
            pages: Tensor::from_data(TensorData::new(pages, [room.sequences, room.pages]), (device, DType::I32)),
        }
    }

    fn placement(&self) -> Placement {
        Placement::new(Sequences::Cached {
            query_offsets: Some(self.offsets.clone().into_dispatch()),
            lengths: self.lengths.clone().into_dispatch(),
            table: Some(self.pages.clone().into_dispatch()),
        })
    }
}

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
    /// Those of the sequences' earlier tokens that some layer lacked.
    earlier: Vec<(SequenceId, Writes)>,
}

impl Batch {
    /// `recorded` are the layers that a graph will write.
    fn of(growths: &[Growth], recorded: BTreeSet<usize>) -> Self {
        let growing = || growths.iter().filter(|growth| !growth.tokens.is_empty());
        let earlier =
            growing().flat_map(|growth| growth.unwritten.iter().map(|writes| (growth.sequence, writes.clone())));
        Self {
            members: growths.iter().map(|growth| (growth.sequence, growth.life.clone())).collect(),
            tokens: super::tokens(growths),
            longest: [growing().map(|own| own.tokens.len()).max(), growing().map(|own| own.tokens.end).max()],
            shortest: growths.iter().map(|growth| growth.tokens.end).min(),
            pages: growths.iter().flat_map(|growth| &growth.pages).max().map_or(0, |page| page + 1),
            writes: Writes::new(recorded),
            earlier: earlier.collect(),
        }
    }

    /// A freed sequence's pages may be another's by now.
    fn freed(&self) -> Option<SequenceId> {
        self.members.iter().find(|(_, life)| life.has_ended()).map(|&(sequence, _)| sequence)
    }
}

#[derive(Debug)]
struct State {
    tables: Tables,
    placement: Placement,
    batch: Batch,
    /// The layers that it has written while a graph was being captured. A replay writes them unseen.
    recorded: BTreeSet<usize>,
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
        let state = State {
            placement: tables.placement(),
            tables,
            batch: Batch::of(growths, BTreeSet::new()),
            recorded: BTreeSet::new(),
        };
        Self { pools, room, state: Arc::new(Mutex::new(state)) }
    }

    /// Makes this the step of another batch, in the same memory.
    pub(super) fn refill(&self, growths: &[Growth]) -> Result<(), CacheError> {
        let new = Tables::upload(growths, self.room, &self.pools.device);
        let mut state = self.state();
        if self.pools.shares_memory() {
            let old = &state.tables;
            overwrite(&old.offsets, new.offsets)?;
            overwrite(&old.lengths, new.lengths)?;
            overwrite(&old.places, new.places)?;
            overwrite(&old.positions, new.positions)?;
            overwrite(&old.pages, new.pages)?;
        } else {
            (state.placement, state.tables) = (new.placement(), new);
        }
        state.batch = Batch::of(growths, state.recorded.clone());
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.pools.take_over();
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn live_state(&self) -> Result<MutexGuard<'_, State>, CacheError> {
        let state = self.state();
        state.batch.freed().map_or(Ok(state), |sequence| Err(CacheError::UnknownSequence { sequence }))
    }

    /// Where the sequences lie now, for a call with the step's own `queries`, or with others if that is `None`.
    pub(super) fn placement(&self, queries: Option<usize>) -> Result<Placement, AttentionError> {
        let State { placement, batch, .. } = &*self.state();
        if let Some(sequence) = batch.freed() {
            return Err(AttentionError::FreedSequence { sequence });
        }
        // A refilled step's spare tokens may be left out.
        match queries.filter(|queries| !(batch.tokens..=self.room.tokens).contains(queries)) {
            Some(found) => Err(AttentionError::StepTokens { found, expected: self.room.tokens }),
            None if queries.is_some() => Ok(Placement { longest: batch.longest, ..placement.clone() }),
            // Only the device knows which sequences have queries, but none has fewer keys than this.
            None => Ok(Placement { longest: [None, batch.shortest], ..placement.clone() }),
        }
    }

    /// The keys and values of `layer` as they are now. The layer exists.
    pub(super) fn written_pools(&self, layer: usize) -> Result<[Tensor<4>; 2], AttentionError> {
        let State { batch, .. } = &*self.state();
        if batch.tokens > 0 && !batch.writes.layers().contains(&layer) {
            return Err(AttentionError::UnwrittenLayer { layer });
        }
        match batch.earlier.iter().find(|(_, writes)| !writes.layers().contains(&layer)) {
            Some(&(sequence, _)) => Err(AttentionError::UnwrittenTokens { sequence, layer }),
            None => Ok(self.pools.layer(layer).expect("`keys` has found it").clone()),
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

    /// Where the cache is, and in what type.
    pub(crate) fn storage(&self) -> (&Device, DType) {
        (&self.pools.device, self.pools.dtype)
    }

    /// Each token's position in its sequence, `[tokens]`, as rotary or learned positions need it.
    pub fn positions(&self) -> Tensor<1, Int> {
        self.state().tables.positions.clone()
    }

    /// Writes the tokens' keys, `[tokens, Hkv, D]`, and values, `[tokens, Hkv, Dv]`, into the pages of a layer,
    /// in place. The tokens are packed in the order of the batch.
    pub fn write(&self, layer: usize, k: Tensor<3>, v: Tensor<3>) -> Result<(), CacheError> {
        let mut state = self.live_state()?;
        self.pools.write(layer, [k, v], state.tables.places.clone())?;
        state.batch.writes.layers().insert(layer);
        if self.pools.is_capturing() {
            state.recorded.insert(layer);
        }
        Ok(())
    }

    /// All keys of the batch's sequences in a layer, for a query for each token, packed as the tokens are.
    ///
    /// They follow the step: a call reads what the layer holds by then, for the batch that the step has by then. It is
    /// refused before the layer's [`write`](Self::write), and after one of the sequences has been freed.
    pub fn keys(&self, layer: usize) -> Result<CachedKeys, CacheError> {
        drop((self.live_state()?, self.pools.layer(layer)?));
        Ok(CachedKeys::of_step(self.clone(), layer))
    }
}
