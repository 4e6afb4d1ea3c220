//! One batch's view of a cache.

use super::{CacheError, CachedKeys, SequenceId, pages::Growth, pools::Pools};
use crate::{overwrite, placement::Placement};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_flash_attention_kernels::Sequences;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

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

#[derive(Debug)]
struct State {
    tables: Tables,
    placement: Placement,
    members: Vec<(SequenceId, Weak<()>)>,
}

fn members(growths: &[Growth]) -> Vec<(SequenceId, Weak<()>)> {
    growths.iter().map(|growth| (growth.sequence, growth.life.clone())).collect()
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
        let state = State { placement: tables.placement(), tables, members: members(growths) };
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
        state.members = members(growths);
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.pools.take_over();
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A freed sequence's pages may be another's by now.
    fn live_state(&self) -> Result<MutexGuard<'_, State>, CacheError> {
        let state = self.state();
        match state.members.iter().find(|(_, life)| life.strong_count() == 0) {
            Some(&(sequence, _)) => Err(CacheError::UnknownSequence { sequence }),
            None => Ok(state),
        }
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
        self.pools.write(layer, [k, v], self.live_state()?.tables.places.clone())
    }

    /// All keys of the batch's sequences in a layer, for queries that are packed as the tokens are. Take
    /// them after the layer's [`write`](Self::write).
    pub fn keys(&self, layer: usize) -> Result<CachedKeys, CacheError> {
        let placement = self.live_state()?.placement.clone();
        let [k, v] = self.pools.layer(layer)?.clone();
        Ok(CachedKeys { k, v, placement })
    }
}
