//! The tensors that tell the kernels of a step where its tokens and pages lie.

use super::growth::Growth;
use crate::{
    AttentionError, lookup, overwrite,
    placement::{Placement, Window},
    rule::Expression,
};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_flash_attention_kernels::Sequences;

/// The sizes of a step's tensors, and what else it keeps from batch to batch.
#[derive(Debug, Clone, Copy)]
pub(super) struct Room {
    pub sequences: usize,
    pub tokens: usize,
    /// In a row of the block table.
    pub pages: usize,
    pub page_size: usize,
    pub window: Option<usize>,
    /// The fewest reads of a key that its shared prefixes must save, for calls to read them apart.
    pub least_saving: usize,
}

/// The kernels see a sequence start at the first page that it still has. So a page behind a window is in no table, and a
/// table is no wider for a longer sequence.
#[derive(Debug)]
pub(super) struct Tables {
    pub offsets: Tensor<1, Int>,
    lengths: Tensor<1, Int>,
    /// With a window, the position of the first row of each sequence's pages.
    first_keys: Option<Tensor<1, Int>>,
    /// Of each token, the row of the pools that it is written to.
    pub places: Tensor<1, Int>,
    pub positions: Tensor<1, Int>,
    pages: Tensor<2, Int>,
}

/// `values`, and `spare` ones after them up to `len`.
pub(super) fn padded(mut values: Vec<i32>, len: usize, spare: i32, device: &Device) -> Tensor<1, Int> {
    values.resize(len, spare);
    Tensor::from_data(TensorData::new(values, [len]), (device, DType::I32))
}

/// A block table of `count` rows, the first of which have these pages.
pub(super) fn block_table<'a>(
    rows: impl Iterator<Item = &'a [usize]>,
    count: usize,
    room: Room,
    device: &Device,
) -> Tensor<2, Int> {
    let mut entries = vec![0; count * room.pages];
    for (pages, row) in rows.zip(entries.chunks_mut(room.pages)) {
        row.iter_mut().zip(pages).for_each(|(entry, &page)| *entry = page as i32);
    }
    Tensor::from_data(TensorData::new(entries, [count, room.pages]), (device, DType::I32))
}

impl Tables {
    /// Spare sequences are empty, and spare tokens belong to none.
    pub fn upload(growths: &[Growth], room: Room, device: &Device) -> Self {
        let (mut offsets, mut lengths) = (vec![0], Vec::new());
        let (mut places, mut positions, mut first_keys) = (Vec::new(), Vec::new(), Vec::new());
        for Growth { grown, tokens, .. } in growths {
            places.extend(tokens.clone().map(|position| grown.place(position, room.page_size) as i32));
            positions.extend(tokens.clone().map(|position| position as i32));
            offsets.push(places.len() as i32);
            let first_key = grown.first_key(room.page_size);
            first_keys.push(first_key as i32);
            lengths.push((tokens.end - first_key) as i32);
        }
        let padded = |values, len, spare| padded(values, len, spare, device);
        Self {
            offsets: padded(offsets, room.sequences + 1, places.len() as i32),
            lengths: padded(lengths, room.sequences, 0),
            // A rule cannot read an empty tensor.
            first_keys: room.window.map(|_| padded(first_keys, room.sequences.max(1), 0)),
            places: padded(places, room.tokens, -1),
            positions: padded(positions, room.tokens, 0),
            pages: block_table(growths.iter().map(|growth| &growth.grown.pages[..]), room.sequences, room, device),
        }
    }

    /// Writes `new` into the memory of these.
    pub fn overwrite(&self, new: Self) -> Result<(), AttentionError> {
        overwrite(&self.offsets, new.offsets)?;
        overwrite(&self.lengths, new.lengths)?;
        self.first_keys.iter().zip(new.first_keys).try_for_each(|(old, new)| overwrite(old, new))?;
        overwrite(&self.places, new.places)?;
        overwrite(&self.positions, new.positions)?;
        overwrite(&self.pages, new.pages)
    }

    pub fn placement(&self, room: Room) -> Placement {
        let window = room
            .window
            .zip(self.first_keys.clone())
            .map(|(size, first_keys)| Window { size, first_key: Expression::of(|at| lookup(first_keys).at(at.batch)) });
        let sequences = Sequences::Cached {
            query_offsets: Some(self.offsets.clone().into_dispatch()),
            lengths: self.lengths.clone().into_dispatch(),
            table: Some(self.pages.clone().into_dispatch()),
        };
        Placement { window, ..Placement::new(sequences) }
    }
}
